"""Find token bugs in any OpenAI-compatible server, by forcing it to generate known bytes."""

from collections.abc import Sequence
from contextlib import ExitStack

from tqdm.auto import tqdm

from toolkit.client.endpoint import Endpoint
from toolkit.client.http_client import HttpClient
from toolkit.errors import RequestError
from toolkit.instruments.probe.check import Check
from toolkit.instruments.probe.checks import CHECKS
from toolkit.instruments.probe.client import ProbeClient
from toolkit.instruments.probe.report import ProbeReport, ServerResults
from toolkit.instruments.probe.session import Session

PerServerOption = str | Sequence[str | None] | None
MAX_TIMEOUT_SECONDS = 86_400


def probe(
    url: str | Sequence[str],
    *,
    model: PerServerOption = None,
    api_key: PerServerOption = None,
    label: PerServerOption = None,
    checks: Sequence[str] | None = None,
    timeout: float = 60,
    progress: bool = False,
) -> ProbeReport:
    """Test OpenAI-compatible servers for token-handling bugs.

    Args:
        url: A server's URL, or a list of URLs to compare.
        model: The served model's name, or one for each URL. By default, the first that the server lists.
        api_key: A key for each URL, or "" for none. It is never read from the environment or shown in a
            report.
        label: A name for each server in the report.
        checks: The names of the checks to run. By default, all except "bad-schema", which can crash a server.
        timeout: The timeout of each request, in seconds.
        progress: Whether to show a progress bar.

    Example:
        with tk.serve(engine) as server:
            report = tk.probe(server.url, checks=["forced-text"])
        assert report.servers[0]["forced-text"].verdict == "pass"
    """
    urls = [url] if isinstance(url, str) else list(url)
    if not urls:
        raise RequestError("url must name at least one server.")
    if not 0 < timeout <= MAX_TIMEOUT_SECONDS:
        raise RequestError(
            f"timeout must be above 0 and at most {MAX_TIMEOUT_SECONDS} seconds, not {timeout}."
        )
    selected_checks = _select_checks(checks)
    models = [model] * len(urls) if isinstance(model, str) else _expand_option(urls, model, "model")
    # A single key is never reused for several URLs, which would send one server's secret to another.
    api_keys, labels = _expand_option(urls, api_key, "API key"), _expand_option(urls, label, "label")
    endpoints = [Endpoint(*pair) for pair in zip(urls, api_keys, strict=True)]
    with ExitStack() as stack:
        clients = [ProbeClient(stack.enter_context(HttpClient(endpoint, timeout))) for endpoint in endpoints]
        # Connect to every server first, so that an error in the last URL discards no results.
        sessions = [Session(*pair) for pair in zip(clients, models, strict=True)]
        return ProbeReport(
            [_run_checks(*pair, selected_checks, progress) for pair in zip(sessions, labels, strict=True)]
        )


def _run_checks(session: Session, label: str | None, checks: list[Check], progress: bool) -> ServerResults:
    client, url = session.client, session.client.endpoint.root_url
    results = [check.run(session) for check in tqdm(checks, url, leave=False, disable=not progress)]
    return ServerResults(
        label or url, url, session.model, client.request_count, client.is_unresponsive, results
    )


def _expand_option(urls: list[str], option: PerServerOption, option_name: str) -> Sequence[str | None]:
    values = [None] * len(urls) if option is None else [option] if isinstance(option, str) else option
    if len(values) != len(urls):
        raise RequestError(
            f"Pass one {option_name} for each of the {len(urls)} URLs, in order; an empty string means none."
        )
    return values


def _select_checks(names: Sequence[str] | None) -> list[Check]:
    if names is None:
        return [check for check in CHECKS.values() if not check.opt_in]
    names = [names] if isinstance(names, str) else names
    for name in names or [""]:
        if name not in CHECKS:
            raise RequestError(f"There is no check named {name!r}; choose from {', '.join(CHECKS)}.")
    return [check for name, check in CHECKS.items() if name in names]
