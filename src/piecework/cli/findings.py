"""How `deploy` and `doctor` show what their checks found."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from piecework.cli.output import print_table

if TYPE_CHECKING:
    from piecework.ops.doctor.findings import Finding


def print_findings(findings: Iterable["Finding"]) -> None:
    rows = [
        (f.status.upper() if f.status == "fault" else f.status, f.check, f.message)
        for f in findings
    ]
    print_table((), rows)


def findings_json(findings: Iterable["Finding"]) -> list[dict[str, str]]:
    return [{"check": f.check, "status": f.status, "message": f.message} for f in findings]
