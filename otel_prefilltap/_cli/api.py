"""`otel_prefilltap.report()`: the command's result for Python. Keywords are read as its flags."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property
from os import PathLike
from typing import Any
from weakref import finalize

from .._types import Json

try:
    import click
    import msgspec

    from .._analysis.compare.comparison import compared
except ModuleNotFoundError as error:
    raise ImportError(f"report() needs the extra otel-prefilltap[cli]. Not installed: {error.name}") from None

from .._analysis.result import Report
from .._analysis.statistics.call_table import call_table
from .._analysis.store import Store
from .._traces.parsing import may_start_workers
from .report import command, read_options

_KEYWORDS = {
    "jaeger",
    "tempo",
    "service",
    "since",
    "until",
    "hosted",
    "header",
    "token",
    "org_id",
    "traces_per_query",
    "tenant",
    "by",
    "compare",
    "ttft_slo",
    "tpot_slo",
    "total_slo",
}


class Result(Report, dict=True, weakref=True, kw_only=True, omit_defaults=True):
    """The fields of `report --json`. It keeps the calls in a temporary folder for as long as it lives."""

    compare: Json | None = None  # what `compare=` found

    @cached_property
    def calls(self) -> list[Json]:
        """The rows of `--calls`, as the `DataFrame` of pandas or Polars takes them."""
        header, *rows = call_table(self._store)
        return [dict(zip(header, row, strict=True)) for row in rows]

    def _keep(self, store: Store) -> None:
        self._store = store


def report(*files: str | PathLike[str], **options: Any) -> Result:
    """What `prefilltap report` says of these files, or of `jaeger=URL` or `tempo=URL`.

    A keyword is a flag's name with underscores, and takes what the flag takes. A time may also be a number of
    seconds, a timedelta or a datetime. A list repeats the flag, and a dict gives each tenant its own target:
    `ttft_slo=[0.5, {"batch": 10}]`. Raises ValueError for a bad value, or a source with no calls to read.
    """
    if unknown := sorted(options.keys() - _KEYWORDS):
        raise TypeError(f"report() has no keyword {unknown[0]!r}. It has {', '.join(sorted(_KEYWORDS))}.")
    if not (files or options.get("jaeger") or options.get("tempo")):
        raise ValueError("Give one source: trace files, jaeger=URL or tempo=URL.")
    flags = [f"--{name.replace('_', '-')}={text}" for name in options for text in _texts(name, options[name])]
    try:
        given = command.make_context("report", [*flags, "--", *map(str, files)]).params
        with ExitStack() as stack, ExitStack() as reading:
            reading.callback(may_start_workers.reset, may_start_workers.set(False))
            analysis, plain, comparison = stack.enter_context(
                compared(*read_options(given), given["compare"])
            )
            compare = comparison.to_dict() if comparison else None
            result = Result(**msgspec.structs.asdict(plain), compare=compare)
            result._keep(analysis.store)
            finalize(result, stack.pop_all().close)
    except click.ClickException as error:
        raise ValueError(error.format_message()) from None
    return result


def _texts(name: str, value: Any) -> Iterator[str]:
    """A keyword's value as it would be typed, once for each time that its flag is given."""
    if isinstance(value, Mapping):
        yield from (f"{key}={text}" for key, each in value.items() for text in _texts(name, each))
    elif isinstance(value, list | tuple | set):
        yield from (text for each in value for text in _texts(name, each))
    elif isinstance(value, timedelta):
        yield f"{value.total_seconds():f}s"
    elif isinstance(value, int | float) and name.endswith(("_slo", "since", "until")):
        yield f"{value:f}s"
    elif value is not None:
        yield str(value)
