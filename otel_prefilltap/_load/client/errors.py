"""Say in one line why a call failed, and what to do about it."""

import errno
import re
import socket
import ssl
from typing import Literal

import httpx

from ..._errors import UserError, causes_of
from ..._names import OK
from ..._phases.breakdown import Breakdown
from ..._text import shorten
from ..._wire.reader import EMPTY_REPLY
from ..._wire.values import dig, loads
from .address import CONNECT_SECONDS, Address

Kind = Literal["unreachable", "key", "model", "url", "too_long", "rejected", "empty", "failed"]

_TOO_LONG = re.compile(
    r"context.{0,12}(length|size|window)|exceed\w*.{0,30}context|maximum (model|prompt) length|max_model_len"
    r"|(prompt|input|message)s? (is |are )?too (long|large)|too many tokens|tokens \+ .max_new_tokens",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(
    r"model.{0,200}(not exist|not.found|not available)|(unknown|invalid|no such) model", re.IGNORECASE
)
_EVERY_ADDRESS_REFUSED = re.compile("Connect call failed|Connection refused")  # as the event loops put it
_MAX_QUOTED = 200


class LoadError(UserError):
    """A call failed, or the server cannot be measured. The message is one line, and holds no key.

    `kind` is the cause: "unreachable", "key", "model", "url", "too_long", "rejected" (a 400 or 422), "empty"
    (no output), or "failed" (anything else, such as a 429 or a timeout).
    """

    exit_code = 1

    def __init__(self, message: str, kind: Kind = "failed", *, server_message: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.server_message = server_message  # the server's own words, in full

    @property
    def is_permanent(self) -> bool:
        """The address, key, model or request caused it, not the load, so trying again will not help."""
        return self.kind not in ("empty", "failed")


def explain(
    call: Breakdown, address: Address, error_body: bytes, exception: BaseException | None
) -> LoadError | None:
    """None for a call that succeeded. `error_body` is the body of a reply whose status is not 2xx."""
    status = call.timeline.status or 0
    reply = call.reply
    if status >= 300:
        return explain_status(status, error_body, address, call.request.model)
    # A reply may come whole, or be spent on unseen reasoning. A lone token is only its end.
    if call.outcome == OK and (call.chunks or (reply.output_tokens or 0) > 1):
        return None
    if call.outcome == OK or reply.error == EMPTY_REPLY:
        return LoadError(f"{address} streamed no output. It may not support stream=true.", "empty")
    if reply.error:
        return LoadError(f"{address} reported an error inside its reply ({address.redact(reply.error)}).")
    if exception is not None:
        return explain_exception(exception, address)
    if call.chunks:
        return LoadError(f"{address} cut its reply short.")
    return LoadError(f"{address} answered, but not with a chat completion. Check the base URL.")


def explain_status(status: int, body: bytes, address: Address, model: str | None) -> LoadError:
    if status in (401, 403):  # not quoted: servers repeat parts of the key
        what = "refused the API key" if "authorization" in address.headers else "wants an API key"
        return LoadError(
            f"{address} {what} ({status}). Pass the key, or set PREFILLTAP_API_KEY. "
            "OPENAI_API_KEY is sent only to OpenAI and to the server of OPENAI_BASE_URL.",
            "key",
        )
    if status < 400:
        return LoadError(f"{address} redirects elsewhere ({status}). Give the final URL.", "url")
    server_message = address.redact(_message(body))
    quoted = f": {shorten(server_message.rstrip('.'), _MAX_QUOTED)}." if server_message else "."
    if status == 413 or (status != 429 and _TOO_LONG.search(server_message)):
        return LoadError(f"The prompt is too long for the server ({status}){quoted}", "too_long")
    if model and status < 500 and _NO_MODEL.search(server_message):
        return LoadError(f"{address} does not serve the model {model!r} ({status}).", "model")
    if status in (404, 405):
        return LoadError(
            f"{address} has no such model or API ({status}). Check the model and the base URL, "
            "which usually ends in /v1.",
            "url",
        )
    kind: Kind = "rejected" if status in (400, 422) else "failed"
    return LoadError(f"{address} answered {status}{quoted}", kind, server_message=server_message)


def explain_exception(exception: BaseException, address: Address) -> LoadError:
    target = f"{address}, through the proxy," if address.proxied else str(address)
    for cause in causes_of(exception):
        if isinstance(cause, OSError) and cause.errno == errno.EMFILE:
            return LoadError("This process may open no more connections. Raise `ulimit -n`.")
        if why := _unreachable(cause):
            return LoadError(f"Cannot connect to {target.rstrip(',')}: {why}", "unreachable")
        if isinstance(cause, TimeoutError):
            return LoadError(f"{address} did not finish its reply before the timeout.")
    return LoadError(f"The connection to {target} broke ({type(exception).__name__}).")


def _unreachable(cause: BaseException) -> str | None:
    if isinstance(cause, ConnectionRefusedError) or _EVERY_ADDRESS_REFUSED.search(str(cause)):
        return "connection refused or no route. Is the server running, and on that port?"
    if isinstance(cause, httpx.ConnectTimeout):
        return f"no answer in {CONNECT_SECONDS:.0f}s."
    if isinstance(cause, OSError) and cause.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return "no route to it."
    if isinstance(cause, socket.gaierror):
        return "the host name is not known."
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}). SSL_CERT_FILE can name your CA."
    if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS. Try http://."
    return "the proxy refused." if isinstance(cause, httpx.ProxyError) else None


def _message(body: bytes) -> str:
    """The words of an error, wherever the server put them. An HTML page has none worth quoting."""
    document = loads(body)
    if document is None:
        text = "" if body.lstrip().startswith(b"<") else body.decode(errors="replace")
    else:
        document = document[0] if type(document) is list and document else document
        places = (("error", "message"), ("error",), ("message",), ("detail",))
        text = next((found for place in places if type(found := dig(document, *place)) is str), "")
    return " ".join(text.split())
