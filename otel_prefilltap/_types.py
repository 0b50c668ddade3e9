"""The plain dicts and tuples that pass between packages."""

from typing import Any

Json = dict[str, Any]  # an object that was read from JSON, or will be written as that
Attributes = dict[str, Any]  # of a span or a resource
Fields = dict[str, Any]  # a row of a query, or the makings of one, by column
Header = tuple[bytes, bytes]  # its name and its value
HostAndPort = tuple[str, int]
Gap = tuple[float, float]  # between two tokens: its seconds, and when it began


def known(fields: Fields) -> Fields:
    """Without the values that are None."""
    return {name: value for name, value in fields.items() if value is not None}
