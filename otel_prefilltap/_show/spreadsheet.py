"""The report's groups and calls as CSV."""

import csv
from collections.abc import Mapping
from typing import Any, TextIO

from .._analysis.analysis import Analysis
from .._analysis.result import Report
from .._analysis.statistics.call_table import call_table
from .._text import csv_cell, write_csv
from .._types import Json


def write_calls(file: TextIO, analysis: Analysis) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(csv_cell, row) for row in call_table(analysis.store))


def write_groups(file: TextIO, report: Report) -> None:
    """A row for each group, with the keys of the JSON joined by underscores."""
    rows = [_flat(group | {"likely": {}}) for group in report.to_dict()["groups"]]
    # These are null for some groups, and have columns of their parts for the others.
    columns = {column: None for row in rows for column in row if column not in ("tail_share", "per_trace")}
    whole = {"complete": report.complete, "seen_share": report.seen_share}
    write_csv(file, [{column: row.get(column) for column in columns} | whole for row in rows])


def _flat(nested: Mapping[str, Any], prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}_")
        else:
            flat[prefix + key] = " ".join(value) if isinstance(value, list) else value
    return flat
