"""Recognise an LLM call, and turn its bytes into facts. No I/O and no clock."""

from .dialects import dialects_for
from .headers import replica_name
from .reader import ReplyReader
from .reply import Reply
from .request import Request, read_request

__all__ = ["Reply", "ReplyReader", "Request", "dialects_for", "read_request", "replica_name"]
