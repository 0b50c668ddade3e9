"""Text and tables in a terminal. Nothing in them is read as markup or as a control code."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from .._text import escape_controls, shorten
from .tables import Table

WIDTH = 100  # at most, since longer lines are hard to read
_MIN_NAME_WIDTH = 12


class Screen:
    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(width=None if sys.stdout.isatty() else WIDTH)

    @property
    def width(self) -> int:
        return min(self.console.width, WIDTH)

    def say(self, text: str = "", style: str = "", label: str = "") -> None:
        self.write(self.wrap(text, style, label))

    def say_each(self, texts: Iterable[str], style: str = "", label: str = "") -> None:
        for text in texts:
            self.say(text, style, label)

    def show(self, table: Table) -> None:
        if table.rows:
            self.write([Text(), *self.wrap(table.title, "bold"), *self.lay_out(table)])

    def write(self, lines: Iterable[Text]) -> None:
        for line in lines:
            self.console.print(line, soft_wrap=True)

    def wrap(self, text: str, style: str = "", label: str = "") -> list[Text]:
        """The label is before the first line, and the other lines hang under that one."""
        lines = Text(escape_controls(text)).wrap(self.console, max(self.width - len(label), 1))
        return [
            Text.assemble((" " * len(label) if number else label, "dim"), (line.plain.rstrip(), style))
            for number, line in enumerate(lines)
        ]

    def lay_out(self, table: Table) -> list[Text]:
        """The header, a rule, and a line for each row. Names are shortened, so that no figure is cut."""
        height = max(heading.count("\n") for heading in table.header) + 1
        headings = [([""] * height + heading.split("\n"))[-height:] for heading in table.header]
        columns = [[*heading, *(row[at] for row in table.rows)] for at, heading in enumerate(headings)]
        names = columns[: table.name_columns]
        figures = columns[table.name_columns :]

        free = self.width - sum(map(_width, figures))
        gap = 2 if free - 2 * len(columns) >= 2 * _MIN_NAME_WIDTH else 1
        name_width = max((free - gap * (len(columns) - 1)) // max(len(names), 1), _MIN_NAME_WIDTH)
        padded = [_pad(shorten_apart(column, name_width), left=False) for column in names]
        padded += [_pad(column, left=True) for column in figures]
        lines = [(" " * gap).join(cells).rstrip() for cells in zip(*padded, strict=True)]
        return [
            *(Text(line, "bold") for line in lines[:height]),
            Text("─" * _width(lines), "dim"),
            *map(Text, lines[height:]),
        ]


def shorten_apart(names: list[str], width: int) -> list[str]:
    """Fit names in a width. Those that would then look the same show the place where they differ."""
    alike = defaultdict(set)
    for name in names:
        alike[_fit(name, width)].add(name)
    short: dict[str, str] = {}
    for label, own in alike.items():
        short |= dict.fromkeys(own, label)
        # A little of what they share stays, so that the difference can be placed.
        shared = sum(1 for _ in takewhile(lambda chars: len(set(chars)) == 1, zip(*own, strict=False)))
        if len(own) > 1 and (skipped := shared - width // 4) > 1:
            rests = shorten_apart([f"…{name[skipped:]}" for name in own], width)
            short |= dict(zip(own, rests, strict=True))
    return [short[name] for name in names]


def _fit(name: str, width: int) -> str:
    """Some characters take two cells."""
    tries = (shorten(name, length) for length in range(width, 0, -1))
    return next(text for text in tries if cell_len(text) <= width)


def _width(lines: list[str]) -> int:
    return max(map(cell_len, lines))


def _pad(column: list[str], *, left: bool) -> list[str]:
    width = _width(column)
    spaces = [" " * (width - cell_len(cell)) for cell in column]
    return [space + cell if left else cell + space for space, cell in zip(spaces, column, strict=True)]
