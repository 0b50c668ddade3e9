"""The options and option types that several commands share."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime, time, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import Any

import click

from .._text import moment

_UNIT_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*(us|ms|min|[smhd])\s*"
TTFT_PRESETS = {"chat": 0.5, "search": 0.3, "code": 0.2, "code-completion": 0.2}
_TTFT_HELP = "Target for the time to first token: a time, or chat (500ms), search (300ms) or code (200ms)."
_TPOT_HELP = "Target for the time per token, such as 50ms."

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    """Several of click's decorators as one."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


# The types of options. --help shows a function's name, in capitals.


def parse_duration(text: str) -> float | None:
    """Seconds from `500ms` or `1h30m`. A bare number is refused: it could be either unit."""
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_PART, text)) or None


def duration(text: str, presets: Mapping[str, float] = {}) -> float:
    """A positive length of time with a unit, or the name of a preset, as seconds."""
    if seconds := presets.get(text.strip().lower().replace(" ", "-")) or parse_duration(text):
        return seconds
    others = f", or one of {', '.join(presets)}" if presets else ""
    raise click.BadParameter(f"{text!r} is not a time above zero with a unit, such as 500ms or 2s{others}")


def when(text: str) -> datetime:
    """An age, a date and time, or the latest time of day so spelled. UTC unless it has an offset."""
    try:
        return max(_moment(text), moment(0))
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r} is neither an age, such as 1h, nor a time, such as 14:05 or 2026-05-01T14:05"
        ) from None


def _moment(text: str) -> datetime:
    now = datetime.now(timezone.utc)
    if seconds := parse_duration(text):
        return now - timedelta(seconds=seconds)
    text = re.sub(r"\s*(Z|UTC)$", "+00:00", text.strip().upper())
    if not re.match(r"\d\d?:", text):
        given = datetime.fromisoformat(text)
        return given.replace(tzinfo=given.tzinfo or timezone.utc).astimezone(timezone.utc)
    of_day = time.fromisoformat(re.sub(r"^(\d):", r"0\1:", text))
    return now - (now - datetime.combine(now, of_day, of_day.tzinfo or timezone.utc)) % timedelta(days=1)


def url(text: str) -> str:
    """An HTTP URL, with or without its scheme."""
    from .._urls import http_url

    try:
        return str(http_url(text))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _target(text: str, presets: Mapping[str, float] = {}) -> tuple[str, float]:
    tenant, _, seconds = text.rpartition("=")
    return tenant, duration(seconds, presets)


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


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# Each is passed as seconds or None.
slo_options = together(
    click.option(
        "--ttft-slo", type=lambda text: duration(text, TTFT_PRESETS), metavar="DURATION", help=_TTFT_HELP
    ),
    click.option("--tpot-slo", type=duration, help=_TPOT_HELP),
)

# Each also takes TENANT=TIME. `slo_settings` turns their values into keywords of the analysis's `Options`.
_slo_option = partial(click.option, type=_target, multiple=True, metavar="[TENANT=]TIME")
traced_slo_options = together(
    _slo_option(
        "--ttft-slo",
        type=lambda text: _target(text, TTFT_PRESETS),
        help=f"{_TTFT_HELP} Repeat any of these three as TENANT=TIME to give a tenant its own.",
    ),
    _slo_option("--tpot-slo", help=_TPOT_HELP),
    _slo_option(
        "--total-slo", help="Target for a whole call, which also judges calls that are not streamed."
    ),
)


def slo_settings(given: dict[str, Any]) -> dict[str, Any]:
    """From the values of `traced_slo_options` among a command's keywords."""
    from .._analysis.slo import Slo

    by_target = {name: dict(given[f"{name}_slo"]) for name in Slo.__struct_fields__}
    settings = {f"{name}_slo": by_tenant.pop("", None) for name, by_tenant in by_target.items()}
    tenants = sorted(set().union(*by_target.values()))
    own = {tenant: Slo(*(by_tenant.get(tenant) for by_tenant in by_target.values())) for tenant in tenants}
    return settings | {"tenant_slos": own}
