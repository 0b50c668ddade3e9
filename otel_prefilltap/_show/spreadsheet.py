"""The report's groups as CSV."""

from collections.abc import Mapping
from typing import Any, TextIO

from .._analysis.result import Report
from .._text import write_csv
from .._types import Json


def write_groups(file: TextIO, report: Report) -> None:
    """A row for each group, with the keys of the JSON joined by underscores."""
    whole = {"complete": report.complete, "seen_share": report.seen_share}
    rows = [_flat(group | {"likely": {}}) for group in report.to_dict()["groups"]]
    # These are null for some groups, and have columns of their parts for the others.
    columns = {column: None for row in rows for column in row if column not in ("tail_share", "per_trace")}
    write_csv(file, [[*columns, *whole], *([*map(row.get, columns), *whole.values()] for row in rows)])


def _flat(nested: Mapping[str, Any], prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}_")
        else:
            flat[prefix + key] = " ".join(value) if isinstance(value, list) else value
    return flat
