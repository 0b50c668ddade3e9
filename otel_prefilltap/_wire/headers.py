"""What a reply's headers say of the server: its timings, its engine and its replica."""

import re
from collections.abc import Iterable

from .._types import Header
from .fields import HEADER_NAMES, LITELLM_PREFIX, read_header_field
from .reply import Reply
from .values import code, text

# Headers that name the replica, from the closest to the engine to the farthest.
_NAMING_REPLICA = (
    "x-upstream-addr",  # nginx, with `add_header X-Upstream-Addr $upstream_addr`
    "target-pod",  # AIBrix
    "x-litellm-model-api-base",  # before the id, since two of LiteLLM's deployments can share an engine
    "x-litellm-model-id",
)
_REPLICA_HEADERS = tuple(
    f"{prefix}{name}".encode() for prefix in (LITELLM_PREFIX, "") for name in _NAMING_REPLICA
)
# What OpenAI and most others, Anthropic, AWS and Azure want in a ticket.
_REQUEST_IDS = (b"x-request-id", b"request-id", b"x-amzn-requestid", b"apim-request-id")
_RETRY_SEPARATOR = re.compile(r", | : ")  # nginx lists every upstream that it tried


def read_headers(headers: Iterable[Header], reply: Reply) -> dict[bytes, bytes]:
    """Record what they say in `reply`, and return them by their names in lower case."""
    by_name = {}
    for raw_name, value in headers:
        by_name[name := raw_name.lower()] = value
        if name in HEADER_NAMES:
            read_header_field(name.decode(), value.decode("latin-1"), reply)
        elif name in _REQUEST_IDS:
            reply.request_id = reply.request_id or code(value.decode("latin-1"))
    if by_name.get(b"server") == b"llama.cpp":
        reply.engine = "llama.cpp"
    elif b"x-compute-type" in by_name:
        reply.engine = "tei" if b"x-compute-tokens" in by_name else "tgi"
    for name in _REPLICA_HEADERS:
        if name in by_name and (replica := replica_name(by_name[name].decode("latin-1"))):
            reply.replica = replica
            break
    return by_name


def replica_name(header: str) -> str | None:
    """The replica that answered, without the credentials, query or fragment of a URL."""
    before, _, after = header.rpartition("@")
    if "?" in before or "#" in before:  # either the `@` is in the query or these are in a password
        return None
    scheme = "".join(before.partition("://")[:2]) if "://" in before else ""
    address = scheme + after.partition("?")[0].partition("#")[0]
    return text(_RETRY_SEPARATOR.split(address)[-1].strip())
