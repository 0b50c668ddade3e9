"""Turn tracing on and off for the whole process."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._guard import log_internal_error
from ._options import TapOptions, make_tap
from ._process import clock, exits, patches, shutdown
from ._tap import lifetime
from ._tap.clients import hook

if TYPE_CHECKING:
    from typing_extensions import Unpack


def instrument(**options: Unpack[TapOptions]) -> None:
    """Trace every LLM call made through httpx, httpx2, aiohttp or urllib3, by clients old and new.

    Spans go to `tracer_provider`; else to `endpoint` and `file`; else to the app's global provider, even one
    set later; else where the `OTEL_*` variables say, by default http://localhost:4318. Calling it again
    replaces the options. A bad option raises here, and nothing else of ours raises into the app. An option
    that takes text defaults to its variable, such as `OTEL_PYTHON_PREFILLTAP_FILE`; a bad one is logged.

    Args:
        tracer_provider: Where spans go.
        meter_provider: Where metrics go, in place of the global provider.
        service_name: The service's name, where we export ourselves.
        endpoint: An OTLP URL, with or without `/v1/traces`. Port 4317 means gRPC.
        file: A file to append OTLP JSON Lines to.
        every_call: A file or an OTLP URL that also gets every call, sampled or not, with the same ids.
        replica_header: A response header that names the replica which served the call.
        tenant_header: The header of the outgoing call that names its tenant; `x-tenant-id` by default.
        tenant_from: Given the outgoing request, returns its tenant or None.
        propagate: Add `traceparent` to calls, so that the server's own spans join the trace.
    """
    previous = hook.tap
    tap = make_tap(options)
    if tap is None:
        uninstrument()
        return
    hook.install(tap)
    exits.intercept()
    if previous is None:
        shutdown.state.get().has_failed = False  # `flush` answers for the calls from here on
    else:
        previous.telemetry.retire()


def uninstrument() -> None:
    """Undo `instrument()`. Calls under way still end as whole trees, and what has ended is exported."""
    previous = hook.tap
    hook.remove()
    if previous is not None:
        lifetime.finish_calls()
        previous.telemetry.close()
    exits.stop_intercepting()
    patches.undo_all()


def flush(timeout: float = 5.0) -> bool:
    """Export the calls that have ended, blocking for at most `timeout` seconds.

    Returns True if all were exported: False on a timeout, or if any were dropped since the last flush.
    An app's own provider is asked to flush too, but does not tell whether its export failed.
    """
    try:
        lifetime.finish_calls()
        is_over = shutdown.flush(shutdown.all_exporters(), clock() + timeout)
        state = shutdown.state.get()
        has_failed = state.has_failed
        state.has_failed = False
        return is_over and not has_failed
    except Exception:
        log_internal_error("flushing")
        return False


class AutoInstrumentor:
    """What `opentelemetry-instrument` loads. Its own base class would tie us to one SDK release."""

    def instrument(self, **given: Any) -> None:
        if hook.tap is None:
            instrument(
                tracer_provider=given.get("tracer_provider"), meter_provider=given.get("meter_provider")
            )

    def uninstrument(self, **given: Any) -> None:
        uninstrument()
