"""Cut a call again, given the round trip from someone who knows it better than we can measure it."""

from __future__ import annotations

from msgspec.structs import replace

from ..._names import DECODE, LAG, NETWORK, POOL_WAIT, QUEUE, UNKNOWN
from ..._phases.breakdown import Breakdown


def with_round_trip(call: Breakdown, seconds: float) -> Breakdown:
    """What this adds to `network` comes out of `queue`, then of `prefill`. The total and `decode` stay."""
    timeline = replace(call.timeline, rtt=seconds)
    if timeline.sent_at is None:
        return call
    first_token_at = max(at for phase, at in call.cuts if phase not in (DECODE, LAG))
    reached_at = min(timeline.sent_at + seconds, first_token_at)
    at_network_end = (NETWORK, QUEUE) if call.source == UNKNOWN else (NETWORK,)
    cuts = [
        (
            phase,
            at
            if phase in (LAG, POOL_WAIT)
            else reached_at
            if phase in at_network_end
            else max(at, reached_at),
        )
        for phase, at in call.cuts
    ]
    return replace(call, timeline=timeline, cuts=cuts)
