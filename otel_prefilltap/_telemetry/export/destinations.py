"""The places to which we export spans ourselves."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from .senders import Send
from .senders.file import FileSender, check_file
from .settings import OtlpSettings, read_every_call_settings, read_settings

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Destination:
    name: str  # holds no secret
    connect: Callable[[Mapping[str, Any]], Send]  # given the resource, in the process that will send
    is_file: bool = False
    takes_unsampled: bool = False


def find_destinations(endpoint: str | None, file: FilePath | None) -> list[Destination]:
    """Those that the options name, or else those of the standard variables."""
    if endpoint is not None or file is not None:
        otlp = [] if endpoint is None else [_over_otlp(read_settings("traces", endpoint))]
        return otlp + ([] if file is None else [_to_file(file)])
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").replace(" ", "").lower().split(",")
    return [_by_exporter_name(name) for name in dict.fromkeys(exporters) if name not in ("none", "")]


def find_every_call_destination(place: FilePath) -> Destination:
    # A host and port with no scheme is refused as a URL, where it would otherwise become a file's name.
    if isinstance(place, str) and re.search(r"://|^[\w.-]+:\d+(/|$)", place):
        return replace(_over_otlp(read_every_call_settings(place)), takes_unsampled=True)
    return replace(_to_file(place), takes_unsampled=True)


def _to_file(file: FilePath) -> Destination:
    path = check_file(file)
    return Destination(path, partial(FileSender, path), is_file=True)


def _over_otlp(settings: OtlpSettings) -> Destination:
    """Each sender's library takes a while to import, so only the one in use is."""
    if settings.is_grpc:
        from .senders.grpc import GrpcSender

        return Destination(str(settings), partial(GrpcSender, settings))
    from .senders.http import HttpSender

    return Destination(str(settings), partial(HttpSender, settings))


def _by_exporter_name(name: str) -> Destination:
    if name == "otlp":
        return _over_otlp(read_settings("traces", None))
    found = entry_points(group="opentelemetry_traces_exporter", name=name)
    if not found:
        raise ValueError(f"OTEL_TRACES_EXPORTER names {name!r}, and no such exporter is installed")
    from .senders.plugin import PluginSender

    return Destination(f"the {name} exporter", partial(PluginSender, found[name].load()))
