"""A page that is only read, such as a sweep's: a verdict, then charts and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from ..tables import Table
from .render import render


@dataclass
class Line:
    name: str
    points: Sequence[tuple[float, float | None]]
    dotted: Sequence[tuple[float, float | None]] = ()  # a second line in the same colour


@dataclass(kw_only=True)
class LineChart:
    """The x axis is logarithmic, and is labelled at the points. So is the y axis, if it is of seconds."""

    title: str
    caption: str
    x_title: str
    y_title: str
    lines: Sequence[Line]
    in_seconds: bool = False
    slo: float | None = None


@dataclass(kw_only=True)
class PhaseBars:
    title: str
    caption: str
    bars: Mapping[str, Mapping[str, float]]  # by label, the seconds of each phase in order

    @property
    def phases(self) -> list[str]:
        return list({phase: None for bar in self.bars.values() for phase in bar if bar[phase]})

    @property
    def longest(self) -> float:
        return max((sum(bar.values()) for bar in self.bars.values()), default=0) or 1


def render_plots(
    title: str,
    *,
    summary: str,
    warnings: Sequence[str],
    headline: str,
    verdicts: Sequence[str],
    changes: Sequence[str],
    charts: Sequence[LineChart],
    phases: PhaseBars,
    tables: Sequence[Table],
) -> str:
    """Every argument is plain text, which is escaped here."""
    return render(
        "plots.html",
        title=title,
        summary=summary,
        warnings=warnings,
        headline=headline,
        verdicts=verdicts,
        changes=changes,
        charts=list(map(asdict, charts)),
        phases=phases,
        tables=tables,
    )
