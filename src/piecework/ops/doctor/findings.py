"""The results of checks. A check is an asynchronous generator of findings."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from piecework.protocol.errors import PieceworkError


@dataclass(frozen=True, slots=True)
class Finding:
    status: Literal["ok", "warning", "fault", "skipped"]
    message: str
    """What is so and, unless all is well, what to do about it."""
    check: str = ""


Findings = AsyncIterator[Finding]


def ok(message: str) -> Finding:
    return Finding("ok", message)


def warning(message: str) -> Finding:
    return Finding("warning", message)


def fault(message: str) -> Finding:
    return Finding("fault", message)


def faults_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "fault"]


async def run_check(name: str, check: Findings) -> list[Finding]:
    """Collect a check's findings. An exception becomes a fault, and stops no other check."""
    found: list[Finding] = []
    try:
        async for finding in check:
            found.append(finding)
    except PieceworkError as error:
        found.append(fault(str(error)))
    except OSError as error:
        found.append(
            fault(f"{error.filename or 'A file'}: {error.strerror}. Check its permissions.")
        )
    except (ValueError, TypeError, KeyError) as error:
        cause = type(error).__name__
        found.append(fault(f"A response was malformed ({cause}). Try another RPC endpoint."))
    return [replace(finding, check=name) for finding in found]
