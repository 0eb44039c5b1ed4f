"""The probe end to end: its report, its command, and misbehaving servers."""

import json
import socket

import pytest

import toolkit as tk
from tests.instruments.probe.injected_faults import ignore_echo, mutates_response
from tests.instruments.probe.proxy import ProxyResponse, build_error, proxy
from tests.server.support import scripted
from tests.support import ROOT
from toolkit.commands import main
from toolkit.errors import RequestError
from toolkit.instruments.probe import client
from toolkit.instruments.probe.checks import CHECKS


@pytest.fixture(scope="module")
def url():
    with tk.serve(scripted("Hello there, friend.")) as server:
        yield server.url


def read_documented_checks():
    """Return the rows of the table of checks in docs/probe.md."""
    page = (ROOT / "docs/probe.md").read_text(encoding="utf-8")
    return [row for line in page.splitlines() if len(row := line.strip("| ").split(" | ")) == 5][1:]


def test_real_model_on_our_server_fails_no_check(engine):
    with tk.serve(engine) as server:
        report = tk.probe(server.url)
    assert report.ok, str(report)
    passed = [f"`{result.check}`" for result in report.servers[0].results if result.verdict == "pass"]
    assert set(passed) >= {row[0] for row in read_documented_checks() if row[2] == "pass"}, str(report)


def test_default_requests_are_valid_and_within_count_and_size_limits(url):
    bodies = []

    def record_body(body, forward):
        bodies.append(body)
        return forward(body)

    with proxy(url, record_body) as recording_url:
        report = tk.probe(recording_url)
    assert report.servers[0].request_count == len(bodies) + 1 < client.MAX_REQUESTS
    assert max(len(json.dumps(body)) for body in bodies) < 1000
    assert all(body["max_tokens"] <= 256 for body in bodies if "temperature" in body)
    assert "strnig" not in json.dumps(bodies)


def test_report_compares_several_servers(url, capsys, tmp_path):
    with proxy(url, ignore_echo) as faulty:
        arguments = [url + "/v1/", faulty + "/v1/chat/completions", "--label", "ours", "--label", "theirs"]
        status = main(
            ["probe", *arguments, "--check", "echo-logprobs", "--save", str(tmp_path / "report.json")]
        )
    assert status == 1
    assert (
        "ours fails no check (1 pass); theirs fails 1 of 1 checks (echo-logprobs)." in capsys.readouterr().out
    )
    saved = json.loads((tmp_path / "report.json").read_text())
    assert [server["results"][0]["verdict"] for server in saved["servers"]] == ["pass", "fail"]
    assert main(["probe", url, "--check", "echo-logprobs"]) == 0
    assert tk.probe([url, url], checks=["leading-space"]).to_frame().verdict.tolist() == ["pass", "pass"]


def test_server_output_is_escaped_in_html_and_terminal(url):
    @mutates_response
    def inject_markup(body, response):
        response.messages[0]["content"] = "<script>\x1b[2J\ud800" if "guided_choice" in body else "Hello"

    with proxy(url, inject_markup) as faulty:
        report = tk.probe(faulty, checks=["forced-text"])
    assert not report.ok
    assert b"<script>" not in report.to_html().encode()
    assert b"\x1b" not in str(report).encode()


def test_api_key_is_redacted_from_error_response(url):
    with (
        proxy(url, lambda body, forward: build_error(401, "Wrong key: hunter2")) as rejecting,
        pytest.raises(RequestError, match=r"HTTP 401: Wrong key: \$API_KEY"),
    ):
        tk.probe(rejecting, api_key="hunter2")


@pytest.mark.parametrize("key", ['sk-a/b"<c>-0123456789', "hunter2"])
def test_api_key_is_redacted_from_error_event(url, key):
    def echo_api_key(body, forward):
        return (
            ProxyResponse(200, [{"error": {"message": f"Bad {key}"}}], True)
            if body.get("stream")
            else forward(body)
        )

    with proxy(url, echo_api_key) as faulty:
        report = tk.probe(faulty, api_key=key, checks=["split-characters"])
    assert report.servers[0]["split-characters"].received == "HTTP 500: Bad $API_KEY"


def test_terminal_escape_in_error_response_is_escaped(url, capsys):
    with proxy(url, lambda body, forward: build_error(401, "\x1b[2J")) as faulty:
        assert main(["probe", faulty]) == 2
    assert capsys.readouterr().err.endswith("HTTP 401: \\x1b[2J.\n")


def test_unusable_server_raises_before_any_check_runs(url):
    bodies = []
    with (
        proxy(url, lambda body, forward: bodies.append(body) or forward(body)) as recording_url,
        pytest.raises(RequestError, match="HTTP 404"),
    ):
        tk.probe([recording_url, url], model=[None, "other"])
    assert len(bodies) == 1


def test_bad_schema_check_is_inconclusive_on_429(url):
    with proxy(
        url, lambda body, forward: build_error(429) if "strnig" in str(body) else forward(body)
    ) as overloaded:
        assert tk.probe(overloaded, checks=["bad-schema"]).servers[0]["bad-schema"].verdict == "inconclusive"


def test_forced_text_is_inconclusive_if_reasoning_exhausts_max_tokens(url):
    @mutates_response
    def exhaust_max_tokens(body, response):
        if "positive" in str(body):
            response.choices[0] |= {"finish_reason": "length", "message": {"reasoning": "Let me see"}}

    with proxy(url, exhaust_max_tokens) as reasoning_url:
        assert (
            tk.probe(reasoning_url, checks=["forced-text"]).servers[0]["forced-text"].verdict
            == "inconclusive"
        )


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (ProxyResponse(200, ["<html>"]), "an unconstrained chat returned"),
        (ProxyResponse(None, []), "broken connection"),
        (ProxyResponse(200, ["x" * (client.MAX_RESPONSE_BYTES + 1)]), "body exceeds 4,194,304 bytes"),
        (build_error(307), "HTTP 307"),
    ],
)
def test_incompatible_server_raises_with_the_cause(url, response, expected_message):
    with (
        proxy(url, lambda body, forward: response) as other,
        pytest.raises(RequestError, match=expected_message),
    ):
        tk.probe(other)


def test_unresponsive_server_gets_no_more_requests_and_fails():
    with (
        tk.serve(scripted("Hello there, friend.")) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        with pytest.raises(RequestError, match="no response"):
            tk.probe(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=0.05)

        def send_oversized_body(body, forward):
            is_baseline = set(body) == {
                "model",
                "messages",
                "temperature",
                "max_tokens",
                "chat_template_kwargs",
            }
            return (
                forward(body) if is_baseline else ProxyResponse(200, ["x" * (client.MAX_RESPONSE_BYTES + 1)])
            )

        with proxy(server.url, send_oversized_body) as url:
            report = tk.probe(url)
    assert report.servers[0].request_count == 2 + client.MAX_CONSECUTIVE_FAILURES
    assert not report.ok
    assert "stopped responding" in report.finding


@pytest.mark.parametrize(
    ("build_arguments", "expected_message"),
    [
        (lambda url: {"url": url.removeprefix("http://")}, "must have the form"),
        (lambda url: {"url": url.replace("//", "//me:secret@")}, "no password"),
        (lambda url: {"url": "http://127.0.0.1:99999"}, "must have the form"),
        (lambda url: {"url": url, "timeout": float("inf")}, "at most 86400 seconds"),
        (lambda url: {"url": url + "?key=secret"}, "no password or query"),
        (lambda url: {"url": [url, url], "api_key": "secret"}, "one API key for each"),
        (lambda url: {"url": url, "api_key": "secret\n"}, "cannot be sent"),
        (lambda url: {"url": url, "checks": ["nonsense"]}, "no check named"),
        (lambda url: {"url": url, "model": "other"}, "HTTP 404"),
    ],
)
def test_invalid_arguments_are_rejected(url, build_arguments, expected_message):
    with pytest.raises(RequestError, match=expected_message) as raised:
        tk.probe(**build_arguments(url))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("stream_body", "expected"),
    [
        (b'data: {"choices": [{"delta": {"content": "a\xf0\x9f"}}]}\n\n', "['a\ufffd']"),
        ('data: {"choices": [{"delta": {"content": "a\u2028b"}}]}\r\r'.encode(), r"['a\u2028b']"),
        (b'data: {"choices": []}\n\ndata: {"choi', """'{"choi'"""),
    ],
)
def test_corrupted_stream_is_reported_with_its_content(url, stream_body, expected):
    class RawResponse(ProxyResponse):
        def encode(self):
            return stream_body

    with proxy(
        url, lambda body, forward: RawResponse(200, []) if body.get("stream") else forward(body)
    ) as faulty:
        result = tk.probe(faulty, checks=["split-characters"]).servers[0]["split-characters"]
    assert (result.verdict, result.received) == ("fail", expected)


def test_docs_list_every_check_with_its_claim():
    assert [row[:2] for row in read_documented_checks()] == [
        [f"`{check.name}`", check.claim.rstrip(".")] for check in CHECKS.values()
    ]
