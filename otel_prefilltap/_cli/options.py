"""Option types that several commands share."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime, time, timedelta, timezone
from pathlib import Path
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

_UNIT_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*(us|ms|min|[smhd])\s*"
TTFT_PRESETS = {"chat": 0.5, "search": 0.3, "code": 0.2, "code-completion": 0.2}


def parse_duration(text: str) -> float | None:
    """Seconds from `500ms` or `1h30m`. A bare number is refused: it could be either unit."""
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_PART, text)) or None


class Duration(click.ParamType):  # type: ignore[type-arg]
    """A positive length of time with a unit, or the name of a preset, as seconds."""

    name = "duration"

    def __init__(self, presets: Mapping[str, float] | None = None) -> None:
        self._presets = presets or {}

    def convert(self, value: str | float, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not isinstance(value, str):
            return value
        seconds = self._presets.get(value.strip().lower().replace(" ", "-")) or parse_duration(value)
        if seconds is None:
            presets = f", or one of {', '.join(self._presets)}" if self._presets else ""
            self.fail(f"{value!r} is not a time above zero with a unit, such as 500ms or 2s{presets}")
        return seconds


class Moment(click.ParamType):  # type: ignore[type-arg]
    """An age, a date and time, or the latest time of day so spelled. UTC unless it has an offset."""

    name = "when"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        if isinstance(value, datetime):
            return value
        try:
            return max(_moment(value), datetime.fromtimestamp(0, timezone.utc))
        except (ValueError, OverflowError):
            self.fail(
                f"{value!r} is neither an age, such as 1h, nor a time, such as 14:05 or 2026-05-01T14:05"
            )


def _moment(text: str) -> datetime:
    now = datetime.now(timezone.utc)
    if seconds := parse_duration(text):
        return now - timedelta(seconds=seconds)
    text = re.sub(r"\s*(Z|UTC)$", "+00:00", text.strip().upper())
    if not re.match(r"\d\d?:", text):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).astimezone(timezone.utc)
    of_day = time.fromisoformat(re.sub(r"^(\d):", r"0\1:", text))
    moment = datetime.combine(now, of_day, of_day.tzinfo or timezone.utc)
    return now - (now - moment) % timedelta(days=1)


class Url(click.ParamType):  # type: ignore[type-arg]
    """An HTTP URL, with or without its scheme."""

    name = "url"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        from .._urls import http_url

        try:
            return str(http_url(value))
        except ValueError as error:
            self.fail(str(error))


class OutputFile(click.Path):
    """A file to write. One that exists is replaced only if it is of the same kind, which spares
    the input in a slip such as `--csv traces.jsonl more.jsonl`."""

    def __init__(self, *suffixes: str, allow_dash: bool = False) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, allow_dash=allow_dash)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(str(super().convert(value, param, ctx)))
        if not path.parent.is_dir():
            self.fail(f"the folder {path.parent} does not exist")
        if path.is_file() and path.suffix.lower() not in self._suffixes:
            self.fail(f"{path} exists and is not a {self._suffixes[0]} file, so it will not be replaced")
        return path


def slo_options(command: _Command) -> _Command:
    """Add `--ttft-slo` and `--tpot-slo`, each passed as seconds or None."""
    ttft = click.option(
        "--ttft-slo",
        type=Duration(TTFT_PRESETS),
        help="Target for the time to first token: a time, or chat (500ms), search (300ms) or code (200ms).",
    )
    tpot = click.option("--tpot-slo", type=Duration(), help="Target for the time per token, such as 50ms.")
    return ttft(tpot(command))


def traced_slo_options(command: _Command) -> _Command:
    """Add `--ttft-slo`, `--tpot-slo` and `--total-slo`, each of which also takes TENANT=TIME.

    `slo_settings` turns their values into keywords of the analysis's `Options`.
    """
    helps = {
        "total": "Target for a whole call, which also judges calls that are not streamed.",
        "tpot": "Target for the time per token, such as 50ms.",
        "ttft": "Target for the time to first token: a time, or chat (500ms), search (300ms) or code "
        "(200ms). Repeat any of these three as TENANT=TIME to give a tenant its own.",
    }
    for name, help in helps.items():
        target = _Target(TTFT_PRESETS if name == "ttft" else None)
        command = click.option(f"--{name}-slo", type=target, multiple=True, help=help)(command)
    return command


class _Target(click.ParamType):  # type: ignore[type-arg]
    name = "[tenant=]time"

    def __init__(self, presets: Mapping[str, float] | None) -> None:
        self._duration = Duration(presets)

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, float]:
        tenant, _, duration = value.rpartition("=")
        return tenant, self._duration.convert(duration, param, ctx)


def slo_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the values of `traced_slo_options` out of a command's keywords."""
    from .._analysis.slo import Slo

    by_target = {name: dict(given.pop(f"{name}_slo")) for name in Slo.__struct_fields__}
    settings = {f"{name}_slo": by_tenant.pop("", None) for name, by_tenant in by_target.items()}
    tenants = sorted(set().union(*by_target.values()))
    own = {tenant: Slo(*(by_tenant.get(tenant) for by_tenant in by_target.values())) for tenant in tenants}
    return settings | {"tenant_slos": own}
