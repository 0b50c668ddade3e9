"""Take values out of JSON that may have any shape. Each function returns None for an invalid value."""

import json
import re
from typing import Any

import msgspec

from .._types import Json

MAX_TEXT = 256
_MAX_INTEGER = 2**63  # OTLP carries no more
_is_code = re.compile(r"[\w.-]{1,64}", re.ASCII).fullmatch
_decode = msgspec.json.Decoder().decode

# What msgspec and json raise for bytes that are not the JSON asked for.
NOT_JSON = (msgspec.MsgspecError, ValueError, RecursionError)


def loads(data: bytes | bytearray) -> Any:
    try:
        return _decode(data)
    except NOT_JSON:
        # Python servers and clients write NaN and lone surrogates, and read them back; msgspec does neither.
        try:
            return json.loads(data.decode("utf-8-sig", "replace"))
        except NOT_JSON:
            return None


def dig(value: Any, *path: str) -> Any:
    for key in path:
        if type(value) is not dict:
            return None
        value = value.get(key)
    return value


def objects(value: Any) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def integer(value: Any) -> int | None:
    return value if type(value) is int and -_MAX_INTEGER <= value < _MAX_INTEGER else None


def count(value: Any) -> int | None:
    # Below 2**53, a sum of counts still fits OTLP's integers.
    return value if type(value) is int and 0 <= value < 2**53 else None


def number(value: Any) -> float | None:
    """A finite number that is not negative, also when it is written as a string."""
    if type(value) not in (float, int, str):
        return None
    try:
        result = float(value)
    except (ValueError, OverflowError):
        return None
    return result if 0 <= result < 1e18 else None


def text(value: Any) -> str | None:
    """A name, capped and safe to encode."""
    if not isinstance(value, str) or not value:
        return None
    capped = str.__str__(value)[:MAX_TEXT]
    return capped if capped.isascii() else capped.encode("utf-8", "replace").decode()


def code(value: Any) -> str | None:
    """A word such as `length` or `rate_limit_error`; never a sentence, which might quote the prompt."""
    if type(value) is int:
        value = str(value)
    return value if type(value) is str and _is_code(value) else None
