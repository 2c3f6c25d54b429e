"""Prints a benchmark's report."""

from forerun.cli.terminal import write, write_columns, write_json
from forerun.errors import ForerunError
from forerun.measure.report import Report, plain


def write_report(report: Report, as_json: bool) -> None:
    """A report that failed is printed whole, and then fails the command."""
    if as_json:
        write_json(plain(report))
    for part in () if as_json else report.shown:
        if isinstance(part, str):
            write(part + "\n")
        else:
            write_columns(part)
    if report.failure:
        raise ForerunError(report.failure)
