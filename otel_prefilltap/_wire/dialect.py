"""The description of one API: how to recognise its requests and read its replies."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import msgspec

from .._types import Json
from .document import read_document
from .fields import BODY_ROOTS
from .reply import Output, Reply

# Field types for `Dialect.plain`: text that is not empty, empty or missing, and null or missing.
Text = Annotated[str, msgspec.Meta(min_length=1)]
Blank = (Annotated[str, msgspec.Meta(max_length=0)] | None, None)
Absent = (None, None)

AZURE_DEPLOYMENT = r"(?:/deployments/(?P<model>[^/]+))?"
# Parts typed like these are not text, in the OpenAI and Anthropic APIs.
TYPED_MEDIA = re.compile(rb'"type":\s*"(?:input_)?(?:image|audio|video|file|document)')


def shape(**fields: Any) -> Any:
    """A JSON object for `Dialect.plain`. Each field is a type, or a pair of a type and a default."""
    rows: list[Any] = [
        (name, *kind) if type(kind) is tuple else (name, kind) for name, kind in fields.items()
    ]
    return msgspec.defstruct("Shape", rows, kw_only=True, gc=False)


def plain_event(**fields: Any) -> Any:
    """The shape of an event that holds only output. It refuses any with an error or a server's timings."""
    return shape(**fields, **dict.fromkeys(("error", *sorted(BODY_ROOTS)), Absent))


@dataclass(frozen=True)
class Dialect:
    path: str
    """A pattern for what precedes the ending. Its groups `model` and `stream` stand in for the body's."""
    endings: tuple[str, ...]
    """The words with which a URL's path may end."""
    operation: str
    provider: str
    read_event: Callable[[Json, Reply], Output]
    """Copies the facts of one event, or of a whole document, to the reply. Returns the kind of its output."""
    read_document: Callable[[bytes], Any] = read_document
    """Decodes a reply that is not streamed. Returns None if it is not JSON."""
    plain: Callable[[], list[tuple[Output, Any]]] = list
    """Shapes of the events that hold output and nothing else of interest.

    Nearly every event of a stream is one. A run of them is only checked against the shape, in C, and
    never reaches `read_event`. A shape must refuse anything that `read_event` would record.
    """
    ends_with_flag: bool = False
    """Only a `true` marks the last event. A shape cannot refuse that, so runs with one are read in full."""
    matches_body: Callable[[Mapping[str, Any]], object] = lambda body: True
    """Whether a body is this API's, where other services use the same path."""
    media: re.Pattern[bytes] | None = TYPED_MEDIA
    """Matches a request whose size in bytes says nothing of its tokens."""
    engine: str | None = None
    json_lines: bool = False
    """Streams are JSON Lines, not server-sent events; and a request streams unless it says otherwise."""
    aws_frames: bool = False
    """Streams are AWS's binary frames."""
    generates: bool = True
    """False for embeddings and rerank, which are never streamed."""

    @cached_property
    def plain_decoders(self) -> list[tuple[Output, Callable[[bytes], list[Any]]]]:
        return [(output, msgspec.json.Decoder(list[kind]).decode) for output, kind in self.plain()]  # type: ignore[valid-type]
