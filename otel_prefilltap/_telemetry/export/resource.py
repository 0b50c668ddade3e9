"""The attributes that say which service, host and process the telemetry comes from."""

from __future__ import annotations

import os
import socket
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

from ..._process import PerProcess
from ..._wire.values import text


def process_resource(service_name: str | None, provider: object = None) -> PerProcess[dict[str, Any]]:
    """That of the app's `provider`, if it has one. A forked child gets ids of its own."""
    # Detectors run now, as at exit they could start no thread.
    found, pid = getattr(provider, "resource", None) or Resource.create(), os.getpid()
    # Without the host, a report could not tell one machine's `localhost:8000` from another's.
    attributes: dict[str, Any] = {HOST_NAME: socket.gethostname(), **found.attributes}
    if name := text(service_name):
        attributes[SERVICE_NAME] = name

    def make() -> dict[str, Any]:
        if os.getpid() == pid:
            return attributes
        ids = {SERVICE_INSTANCE_ID: str(uuid4()), PROCESS_PID: os.getpid(), PROCESS_PARENT_PID: os.getppid()}
        return {key: ids.get(key, value) for key, value in attributes.items()}

    return PerProcess(make)
