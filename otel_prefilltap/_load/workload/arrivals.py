"""When calls arrive, how large they are and whose, and the options that reshape them."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from ..._engine.arrays import Array, positions_by_value
from ..._engine.calls import Columns
from ..._text import counted, duration
from ..table import Values

MOONCAKE_BLOCK_TOKENS = 512
_BLOCK_ID = re.compile(r"(?<![.\d])\d{1,40}")  # less any decimals; 40 digits hold a 128-bit hash
MAX_CALLS = 2_000_000
MAX_TOKENS = 10_000_000  # of one prompt or reply


@dataclass
class Calls(Columns):
    at: Array  # seconds
    input_tokens: Array
    output_tokens: Array
    tenant: Array  # empty text for none
    blocks: Array  # text with the ids of its prompt's pieces: the same id stands for the same words

    def block_ids(self, call: int) -> list[int]:
        return list(map(int, _BLOCK_ID.findall(self.blocks[call])))


@dataclass
class Workload:
    calls: Calls  # in order of time, which counts from the first
    notes: list[str] = field(default_factory=list)  # what was left out, assumed or changed
    block_tokens: float = MOONCAKE_BLOCK_TOKENS  # in each piece


@dataclass(frozen=True, kw_only=True)
class Window:
    """The part of a workload to replay. Its seconds are the workload's own, at any speed."""

    skip: float | None = None
    duration: float | None = None
    limit: int | None = None

    def _bounds(self, times: Values) -> tuple[int, int]:
        """The slice of these times, which are in order and on any clock."""
        edges = np.cumsum([self.skip or 0.0, self.duration or np.inf])
        start, end = np.searchsorted(np.round(times - times[0], 6), edges).tolist()
        end = min(end, start + (self.limit or end))
        if end - start > MAX_CALLS:
            raise ValueError(f"That is over {MAX_CALLS:,} calls. Choose a part with --limit or --duration.")
        return start, end

    def ends_within(self, times: Values) -> bool:
        """Whether these times are in order, and reach past the window."""
        return self._bounds(np.sort(times))[1] < len(times) and bool(np.all(np.diff(times) >= 0))

    def select(self, calls: Calls) -> Calls:
        """From calls in any order, and on any clock."""
        order = np.argsort(calls.at, kind="stable")
        chosen = calls[order[slice(*self._bounds(calls.at[order]))]]
        if not chosen:
            raise ValueError(
                "No call arrives in the part that --skip and --duration choose. "
                f"The last comes {duration(float(np.ptp(calls.at)))} after the first."
            )
        return replace(chosen, at=np.round(chosen.at - chosen.at[0], 6))


@dataclass(frozen=True, kw_only=True)
class Shape:
    without: tuple[str, ...] = ()  # tenants
    speed: float = 1.0
    max_gap: float | None = None
    uniform: bool = False
    input_scale: float = 1.0
    output_scale: float = 1.0
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None

    def reshape(self, workload: Workload) -> Workload:
        notes = list(workload.notes)
        calls = workload.calls[np.isin(workload.calls.tenant, self.without, invert=True)]

        def resized(noun: str, given: Array, scale: float, maximum: int | None) -> Array:
            counts = np.maximum(np.rint(given * scale), 1).astype(np.int64)
            maximum = min(maximum or MAX_TOKENS, MAX_TOKENS)
            if cut := np.count_nonzero(counts > maximum):
                notes.append(f"Cut {cut:,} of {len(counts):,} {noun} to {maximum:,} tokens.")
            return np.minimum(counts, maximum)

        calls.input_tokens = resized("prompts", calls.input_tokens, self.input_scale, self.max_input_tokens)
        calls.output_tokens = resized(
            "replies", calls.output_tokens, self.output_scale, self.max_output_tokens
        )
        times = calls.at / self.speed
        if self.max_gap:
            excess = np.maximum(np.diff(times, prepend=0) - self.max_gap, 0)
            times -= np.cumsum(excess)
            if pauses := int(np.count_nonzero(excess)):
                notes.append(f"Shortened {counted(pauses, 'pause')} to {duration(self.max_gap)}.")
        if self.uniform:
            calls = _interleaved(calls)
            times = np.linspace(0, times[-1], len(times))
        return Workload(replace(calls, at=times), notes, workload.block_tokens * self.input_scale)


def _interleaved(calls: Calls) -> Calls:
    """Each tenant's calls spread among the others'. Back to back, they would be a burst however spaced."""
    progress = np.empty(len(calls))
    for own in positions_by_value(calls.tenant).values():
        progress[own] = (np.arange(len(own)) + 0.5) / len(own)
    return calls[np.argsort(progress, kind="stable")]
