"""The attributes that say which service, host and process the telemetry comes from."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from opentelemetry.sdk.resources import (
    HOST_NAME,
    PROCESS_PARENT_PID,
    PROCESS_PID,
    SERVICE_INSTANCE_ID,
    SERVICE_NAME,
    Resource,
)

from ..._types import Attributes
from ..._wire.values import text


def plan_resource(service_name: str | None) -> Callable[[object], Attributes]:
    """Return what gives a process's resource. That is the app's provider's, if it is given one."""
    detected, pid = Resource.create(), os.getpid()  # now, as at exit its detectors could start no thread

    def describe_process(provider: object) -> Attributes:
        # Without the host, a report could not tell one machine's `localhost:8000` from another's.
        attributes = {HOST_NAME: socket.gethostname(), **getattr(provider, "resource", detected).attributes}
        if name := text(service_name):
            attributes[SERVICE_NAME] = name
        if os.getpid() != pid:  # a forked child gets ids of its own
            ids = {
                SERVICE_INSTANCE_ID: str(uuid4()),
                PROCESS_PID: os.getpid(),
                PROCESS_PARENT_PID: os.getppid(),
            }
            attributes = {key: ids.get(key, value) for key, value in attributes.items()}
        return dict(_plain(attributes))

    return describe_process


def _plain(value: Any) -> Any:
    """A resource may hold anything. The senders take numbers, valid text, tuples and dicts of those."""
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(_plain(each) for each in value if each is not None)
    is_number = type(value) in (bool, int, float) and abs(value) < 2**63  # OTLP's limit, which NaN fails too
    return value if is_number else str(value).encode("utf-8", "replace").decode()
