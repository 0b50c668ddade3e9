"""What is known of the engines behind the traced addresses."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..._engine import EngineCalls, EngineFit


class SpeedChange(NamedTuple):
    at_us: int
    factor: float  # how many times as long decoding takes since


@dataclass
class FleetEngine:
    """One scheduler: a model on one replica, whichever addresses lead to it."""

    engine_id: int
    pool_id: int  # shared by the replicas of one address and model
    server_ids: list[int]  # the busiest first
    model: str | None
    replica: str | None
    replica_inferred: bool = False
    told_by_pace: bool = False  # an inferred replica that is certain even with no fit
    call_count: int = 0
    tokens_estimated: bool = False  # most prompts had no usage, so sizes and limits are in guessed tokens
    mixed: bool = False  # its calls seem to come from several replicas that could not be told apart
    unaligned_hosts: list[str] = field(default_factory=list)  # unchecked clocks, where no model matches
    speed_change: SpeedChange | None = None  # `fit` and `Fleet.calls` then cover only the time since
    fit: EngineFit | None = None  # None: a hosted API, too few calls, or too many busier engines


@dataclass
class Fleet:
    engines: list[FleetEngine]  # by engine_id
    origin_us: int  # what arrival times count from
    clock_offsets: dict[str, float]  # the seconds by which a host's clock was ahead, where it was corrected
    calls_by_engine: dict[int, EngineCalls]

    def calls(self, engine_id: int) -> EngineCalls:
        """The calls that occupied this engine. `row` is the `rowid` in `calls`, and a tenant its id."""
        return self.calls_by_engine[engine_id]
