"""On a local Ray cluster, bound to loopback and with metadata queries disabled. The tests share it."""

import contextlib
import json
import os
import signal
import socket
import tempfile
import threading
import time

import psutil
import pytest

import toolkit as tk
from tests.batch.support import (
    build_request,
    count_rows,
    extract_result,
    read_results,
    start_batch_process,
    wait_for_rows,
    write_requests,
)
from tests.support import SMOLLM2
from toolkit.errors import EngineError, RequestError
from toolkit.output.logprobs import describe_token

ray = pytest.importorskip("ray")

from toolkit.batch.cluster import Placement, connect_to_cluster, plan_placement  # noqa: E402


@pytest.mark.parametrize(
    ("nodes", "workers", "backend", "expected"),
    [
        ([{"CPU": 32, "GPU": 4}, {"CPU": 8}], None, "auto", Placement(4, None)),
        ([{"CPU": 32, "GPU": 4}], 2, "cpu", Placement(2, 16)),
        ([{"CPU": 16}, {"CPU": 16}, {"memory": 1}], None, "auto", Placement(2, 16)),
        ([{"CPU": 16}, {"CPU": 4}], 4, "auto", Placement(4, 4)),
    ],
)
def test_placement_assigns_one_gpu_or_equal_cores_to_each_worker(nodes, workers, backend, expected):
    assert plan_placement(nodes, workers, backend) == expected


@pytest.mark.parametrize(("workers", "backend"), [(3, "auto"), (0, "auto"), (None, "triton")])
def test_infeasible_worker_count_is_rejected(workers, backend):
    with pytest.raises(RequestError, match="Cannot run"):
        plan_placement([{"CPU": 2}], workers, backend)


def test_invalid_address_is_rejected_without_retries(model, tmp_path):
    path = write_requests(tmp_path / "in.jsonl", [build_request(0)])
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        for invalid_address, cause in [
            (address, "No Ray cluster is reachable"),
            (f"ray://{address}", "HOST:PORT"),
        ]:
            with pytest.raises(RequestError, match=cause):
                tk.run_batch(model, path, tmp_path / "out.jsonl", ray=invalid_address)


@pytest.fixture(scope="module")
def cluster():
    # Not pytest's tmp_path, whose path is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        connect_to_cluster(
            "local", num_cpus=2, num_gpus=0, object_store_memory=200 * 2**20, _temp_dir=directory
        ) as address,
    ):
        yield address


def iterate_child_processes():
    """This test's descendants, with their command lines and connections."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            yield process, " ".join(process.cmdline()), process.net_connections()


def test_two_worker_job_survives_worker_kill_and_equals_local_run(cluster, model, reference_job, tmp_path):
    (path, expected), output = reference_job, tmp_path / "out.jsonl"
    with start_batch_process(
        model.name, path, output, "--ray", cluster, "--workers", 2, "--max-running", 4, cwd=model.parent
    ) as job:
        try:
            wait_for_rows(job, output, 1)
            processes = list(iterate_child_processes())
            workers = [process for process, command, _ in processes if "EngineWorker" in command]
            assert len(workers) == 2
            max(workers, key=lambda worker: worker.cpu_times().user).kill()
            assert count_rows(output) < len(expected)
            _, errors = job.communicate(timeout=900)
        finally:
            job.kill()
    assert job.returncode == 1, errors  # the input has malformed lines
    assert "A Ray worker died and was restarted" in errors
    assert all("row" in line for line in errors.splitlines() if line), errors  # no Ray log lines
    assert read_results(output) == expected

    endpoints = [
        endpoint
        for _, _, connections in processes
        for connection in connections
        for endpoint in (connection.laddr, connection.raddr)
        if endpoint
    ]
    assert {endpoint.ip.removeprefix("::ffff:") for endpoint in endpoints} <= {"127.0.0.1", "::1"}
    assert not [command for _, command, _ in processes if "dashboard/dashboard.py" in command]


def test_dataset_gets_result_column(cluster, model, reference_job):
    path, expected = reference_job
    lines = path.read_text(encoding="utf-8").split("\n")[:7]
    dataset = ray.data.range(7, override_num_blocks=1).map(lambda row: row | {"text": lines[row["id"]]})
    rows = tk.answer_dataset(dataset, model).take_all()
    assert {row["id"] + 1: extract_result(json.loads(row["result"])) for row in rows} == {
        i: expected[i] for i in range(1, 8)
    }
    with pytest.raises(RequestError, match="JSON text"):
        tk.answer_dataset(ray.data.from_items([build_request(0)]), model, column="body")


def test_worker_load_error_ends_job_with_one_line_message(cluster, reference_job, tmp_path):
    with pytest.raises(EngineError, match=r"^A Ray worker failed with LoadError: .* has no config.json.*$"):
        tk.run_batch(tmp_path, reference_job[0], tmp_path / "out.jsonl", ray="auto", tokenizer=SMOLLM2)


def test_job_on_busy_cluster_logs_what_it_waits_for(
    cluster, model, reference_job, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("toolkit.batch.monitor.FIRST_REPORT_SECONDS", 2)
    expected_message = (
        "Ray to start 1 of 1 workers, which need 1 CPU each (0 of the cluster's 2 CPUs are free)"
    )
    reservation = ray.util.placement_group([{"CPU": 2}])
    assert reservation.wait(120)

    def release_after_message():
        deadline = time.monotonic() + 120
        while expected_message not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.1)
        ray.util.remove_placement_group(reservation)

    path, output = (
        write_requests(tmp_path / "in.jsonl", [build_request(0, max_tokens=8)]),
        tmp_path / "out.jsonl",
    )
    (thread := threading.Thread(target=release_after_message)).start()
    tk.run_batch(model, path, output, ray="auto")
    thread.join()
    assert expected_message in caplog.text
    assert read_results(output) == {1: reference_job[1][1]}


@pytest.mark.slow
def test_request_that_kills_its_worker_gets_an_error_row(cluster, model, reference_job, tmp_path):
    fatal_token = 777

    def exit_on_fatal_token(table, token, *arguments, **keywords):
        if token == fatal_token:
            os._exit(1)
        return describe_token(table, token, *arguments, **keywords)

    requests = [build_request(i, max_tokens=8 + i) for i in range(7)]
    requests[3] = build_request(3, logit_bias={fatal_token: 100})
    path, output = write_requests(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
    summary = tk.run_batch(
        model, path, output, ray="auto", seams=tk.Seams(describe_token=exit_on_fatal_token)
    )
    assert (summary.rows, summary.errors) == (7, 1)
    actual = read_results(output)
    message = "Line 4: The Ray worker died 2 times while running only this request."
    assert actual.pop(4) == ("row-3", {"code": "worker_died", "message": message}, None)
    assert actual == {line: reference_job[1][line] for line in actual}


@pytest.mark.slow
def test_worker_that_dies_while_loading_ends_the_job(cluster, model, tmp_path):
    class FatalSetting:
        def __lt__(self, other):
            os._exit(1)

        __gt__ = __lt__

    path = write_requests(tmp_path / "in.jsonl", [build_request(0)])
    with pytest.raises(EngineError, match="died 2 times while loading"):
        tk.run_batch(model, path, tmp_path / "out.jsonl", ray="auto", gpu_memory_utilization=FatalSetting())


@pytest.mark.slow
def test_large_file_is_processed_in_partitions(cluster, model, reference_job, tmp_path, monkeypatch):
    (path, expected), output = reference_job, tmp_path / "out.jsonl"
    monkeypatch.setattr("toolkit.batch.distributed.PARTITION_BYTES", path.stat().st_size // 3)
    tk.run_batch(model, path, output, ray="auto")
    assert read_results(output) == expected


@pytest.mark.slow
def test_sigint_stops_local_cluster_and_job_resumes_without_ray(model, reference_job, tmp_path):
    (path, expected), output = reference_job, tmp_path / "out.jsonl"
    with start_batch_process(model, path, output, "--ray", "local", "--max-running", 4) as job:
        wait_for_rows(job, output, 1)
        children = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGINT)
        errors = job.communicate(timeout=900)[1]
    assert job.returncode == 130, errors
    assert "Traceback" not in errors
    alive = psutil.wait_procs(children, timeout=30)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert 0 < tk.run_batch(model, path, output).resumed < len(expected)
    assert read_results(output) == expected
