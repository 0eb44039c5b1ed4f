"""A check is a function that returns why it passed, or raises an exception of `errors`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from toolkit.instruments.probe.errors import CheckFailure, Inconclusive, ServerFailure, Unsupported
from toolkit.instruments.probe.session import Session
from toolkit.instruments.saved_keys import saved_keys

Verdict = Literal["pass", "fail", "unsupported", "inconclusive"]
CheckFunction = Callable[[Session], str]


@saved_keys(
    check="check",
    verdict="verdict",
    detail="detail",
    expected="expected",
    received="received",
    cause="cause",
    workaround="workaround",
    curl="curl",
)
@dataclass(frozen=True)
class CheckResult:
    """The result of one probe check on one server. The last five fields describe a failure.

    Attributes:
        check: The check's name.
        verdict: "pass", "fail", "unsupported" or "inconclusive".
        detail: The reason for the verdict.
        expected: The value that a correct server returns.
        received: The value that this server returned.
        cause: The likely cause.
        workaround: How a client can avoid the fault.
        curl: A command that reproduces the request. It reads the key from `$API_KEY`.
    """

    check: str
    verdict: Verdict
    detail: str
    # The remaining fields are set only if the verdict is "fail".
    expected: str = ""
    received: str = ""
    cause: str = ""
    workaround: str = ""
    curl: str = ""


@dataclass(frozen=True)
class Check:
    name: str
    claim: str  # the property that a correct server has
    cause: str
    workaround: str
    function: CheckFunction
    opt_in: bool = False

    def run(self, session: Session) -> CheckResult:
        try:
            return CheckResult(self.name, "pass", self.function(session))
        except Unsupported as reason:
            return CheckResult(self.name, "unsupported", str(reason))
        except Inconclusive as reason:
            return CheckResult(self.name, "inconclusive", str(reason))
        except CheckFailure as failure:
            cause = self.cause
            if isinstance(failure, ServerFailure):
                cause = f"An exception in the server; see its log. One possible cause: {cause}"
            evidence = failure.expected, failure.received, cause, self.workaround, failure.curl
            return CheckResult(self.name, "fail", f"received {failure.received}", *evidence)


def check(
    *, name: str | None = None, cause: str, workaround: str, opt_in: bool = False
) -> Callable[[CheckFunction], Check]:
    """Declare a check. The first line of the decorated function's docstring is its claim.

    `name` is what `--check` takes and reports store; it defaults to the function's name, hyphenated.
    """

    def create_check(function: CheckFunction) -> Check:
        claim = (function.__doc__ or "").partition("\n")[0]
        return Check(name or function.__name__.replace("_", "-"), claim, cause, workaround, function, opt_in)

    return create_check
