"""One HTML file of text, tables and plotly charts that needs no network.

Every function here takes plain text and escapes it, except where a parameter is called `html`.
"""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import msgspec
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from ... import _names as names
from ..._text import inert
from ..tables import Table

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PHASE_COLOURS = {
    names.POOL_WAIT: "#cc79a7",
    names.NETWORK: "#56b4e9",
    names.QUEUE: "#d55e00",
    names.PREFILL: "#f0c000",
    names.DECODE: "#0072b2",
    names.UNSPLIT: "#999999",
}

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1e21; background: #fff;
       max-width: 1100px; margin: 0 auto; padding: 8px 16px 48px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin-bottom: 0 } h2 { font-size: 19px; margin: 36px 0 4px } h3 { margin: 0 }
p, ul { margin: 6px 0 } ul { padding-left: 20px } .quiet { color: #5c6370; font-size: 13px }
.box { border-left: 4px solid #0072b2; background: #f5f7fa; padding: 10px 14px; margin: 10px 0 }
.warning { border-color: #d55e00; background: #fff4ec }
.table { overflow: auto; max-height: 480px }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 4px 8px; text-align: right; white-space: nowrap; border-bottom: 1px solid #e3e6ea }
th { position: sticky; top: 0; background: #fff; white-space: pre; vertical-align: bottom }
th:first-child, td:first-child { text-align: left; max-width: 45vw; overflow: hidden;
                                 text-overflow: ellipsis }
"""
_DRAW = """
for (const data of document.querySelectorAll("script.chart")) {
  const chart = JSON.parse(data.textContent);
  Plotly.newPlot(data.previousElementSibling, chart.data, chart.layout,
                 {responsive: true, displayModeBar: false});
}
"""
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_AXIS = {"automargin": True, "gridcolor": "#e3e6ea", "zeroline": False}


def page(title: str, html: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{_STYLE}</style><body>{tag('h1', title)}{''.join(html)}"
        f"<script>{get_plotlyjs()}</script><script>{_DRAW}</script></body></html>"
    )


def tag(name: str, text: str, css_class: str = "") -> str:
    opening = f'{name} class="{css_class}"' if css_class else name
    lines = "\n".join(map(inert, text.split("\n")))
    return f"<{opening}>{escape(lines)}</{name}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(tag("th", cell) for cell in header)
    body = "".join(f"<tr>{''.join(tag('td', cell) for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def figures(rows: Table) -> str:
    return tag("h2", rows.title) + table(rows.header, rows.rows) if rows.rows else ""


def section(title: str, captions: list[str], html: str) -> str:
    return tag("h2", title) + tag("p", " ".join(captions), "quiet") + html


def chart_text(text: str) -> str:
    """Plotly reads tags and links in its labels, so pass each name in a chart through this."""
    return escape(inert(text), quote=False).replace("%", "&#37;")


def chart(traces: Sequence[Mapping[str, Any]], height: int = 380, least_width: int = 0, **layout: Any) -> str:
    """Draw plotly traces, given as plain dicts, since plotly's own classes are slow to import.

    On a screen narrower than `least_width` pixels, the chart scrolls.
    """
    layout = {
        "height": height,
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.0, "traceorder": "normal"},
        **layout,
        "xaxis": {**_AXIS, **layout.get("xaxis", {})},
        "yaxis": {**_AXIS, **layout.get("yaxis", {})},
    }
    data = msgspec.json.encode({"data": traces, "layout": layout}).decode().replace("<", "\\u003c")
    return (
        f'<div style="overflow:auto hidden"><div style="height:{height}px;min-width:{least_width}px"></div>'
        f'<script type="application/json" class="chart">{data}</script></div>'
    )
