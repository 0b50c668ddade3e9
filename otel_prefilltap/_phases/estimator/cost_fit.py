"""Keep one server's cost curve: when to trust it, when to refine it, and when to give it up."""

from __future__ import annotations

from collections import Counter, deque
from math import inf

from .cost_curve import FAR, NEAR, TIGHT, Curve, Sample, Size, low_edge, refine

_EVIDENCE_TO_TRUST = 4.9  # four calls that agree closely
_SOLID_EVIDENCE = 8.0
_RECENT_CALLS = 32
_KEPT_PER_OCTAVE = 8
_LOW_CALLS_TO_RELEARN = 3.0
_HIGH_CALLS_OF_OVERLOAD = 3
_CALLS_OF_A_JUMP = 6
_CALLS_BETWEEN_REFITS = 256  # at most, on a server that shows no edge
_STEEPEST_GROWTH = 1.4  # past the sizes seen, cost may grow as this power of size


class CostFit:
    """Until trusted, the curve follows the latest calls.

    From then on it stands on a few calls of each size, which are never replaced, so no overload can wear it
    away. Only calls that are too fast for it, or proof of a slower engine, make it start over.
    """

    def __init__(self) -> None:
        self.curve = Curve()
        self.calls = 0
        self.evidence = 0.0
        self.trusted = False
        self._recent: deque[Sample] = deque(maxlen=_RECENT_CALLS)
        self._kept: list[Sample] = []
        self._kept_by_octave: Counter[tuple[int, bool]] = Counter()
        self._smallest = self._largest = (1.0, 0.0)  # tokens and seconds at the ends of what was seen
        self._calmest: Curve | None = None
        self._started_at_call = self._refit_at_call = 0
        self._low_calls = 0.0
        self._high_calls = 0  # in a row

    @property
    def solid(self) -> bool:
        return self.evidence >= _SOLID_EVIDENCE

    @property
    def long_overloaded(self) -> bool:
        return self._high_calls >= 2 * _CALLS_OF_A_JUMP

    @property
    def overloaded(self) -> bool:
        return self._high_calls >= _HIGH_CALLS_OF_OVERLOAD

    def ceiling(self, size: Size, expected: float) -> float:
        """The most that a prompt could cost without queueing, given how far it is from those seen."""
        tokens = self.curve.computed_tokens(size)
        largest, seconds = self._largest
        if tokens > largest:
            growth = tokens / largest
            steepest = min(growth**_STEEPEST_GROWTH, growth * (2000 + tokens) / (2000 + largest))
            expected = max(expected, seconds * steepest)
        elif tokens < self._smallest[0]:
            expected = max(expected, self._smallest[1] * (1000 + tokens) / (1000 + self._smallest[0]))
        return expected * NEAR

    def learn(self, sample: Sample) -> None:
        self.calls += 1
        self._recent.append(sample)
        if self.trusted:
            self._check(sample)
            return
        is_high = sample.seconds > FAR * self.curve.seconds(sample.size)
        self._high_calls = self._high_calls + 1 if is_high else 0
        if self._high_calls >= _CALLS_OF_A_JUMP and (calm := self._before_jump()):
            self._start_from(calm, evidence_needed=-inf)
        elif self.calls >= self._refit_at_call:
            age = self.calls - self._started_at_call
            self._refit_at_call = self.calls + min(1 + (age // 12) ** 2, _CALLS_BETWEEN_REFITS)
            self._start_from(list(self._recent))
            self._refuse_standing_queue()

    def _before_jump(self) -> list[Sample] | None:
        """Noise does not jump and stay up. If the waits did, the calls before were calm, however noisy."""
        calm = list(self._recent)
        ratios = [sample.seconds / self.curve.seconds(sample.size) for sample in calm]
        before = sorted(ratios[:-_CALLS_OF_A_JUMP])
        if len(before) < 4 or min(ratios[-_CALLS_OF_A_JUMP:]) < FAR * before[-1 - len(before) // 8]:
            return None
        return calm[:-_CALLS_OF_A_JUMP]

    def _refuse_standing_queue(self) -> None:
        """A calm spell too noisy to trust still shows that a much higher edge is a queue."""
        if self.calls < 10:
            return
        curve, calmest = self.curve, self._calmest
        rise = min(curve.seconds(s.size) / calmest.seconds(s.size) for s in self._recent) if calmest else 0
        if rise < 1:
            self._calmest = curve
        elif calmest and rise > FAR and not self._engine_slowed(calmest):
            self.trusted, self.evidence = False, 0.0

    def _check(self, sample: Sample) -> None:
        size, seconds = sample.size, sample.seconds
        expected = self.curve.seconds(size)
        if self._keep(sample, expected):
            expected = self.curve.seconds(size)

        if seconds * NEAR < expected:
            self._low_calls += 1
            self._high_calls = 0
        elif seconds < expected * NEAR:
            self._low_calls = max(0.0, self._low_calls - 0.2)
            self._high_calls = 0
        elif seconds > self.ceiling(size, expected):
            self._high_calls += 1
        if self._low_calls >= _LOW_CALLS_TO_RELEARN or (
            self._high_calls % _RECENT_CALLS == _RECENT_CALLS - 1 and self._engine_slowed(self.curve)
        ):
            self._started_at_call = self._refit_at_call = self.calls
            self._low_calls = self._high_calls = 0
            self._start_from(list(self._recent))

    def _keep(self, sample: Sample, expected: float) -> bool:
        """Refine the curve with a call of a size that it has seen few of, unless the call may have queued."""
        size, seconds = sample.size, sample.seconds
        octave = _octave(size)
        kept = self._kept_by_octave[octave]
        if kept >= _KEPT_PER_OCTAVE:
            return False
        if self.overloaded:
            limit = expected * TIGHT
        elif kept < 3 or not self.solid:
            uncached = size.missing(size.repeated)
            limit = max(expected * FAR, self.ceiling(uncached, self.curve.seconds(uncached)))
        else:
            limit = self.ceiling(size, expected)
        if seconds >= limit and (self.solid or not sample.seen):
            return False
        self._kept_by_octave[octave] += 1
        self._kept.append(sample)
        surprising = not expected / NEAR < seconds < expected * NEAR
        if kept == 0 or surprising or not self.solid or len(self._kept) % 8 == 0:
            self._refit(_EVIDENCE_TO_TRUST / 2)
        return True

    def _engine_slowed(self, curve: Curve) -> bool:
        """A slower engine multiplies small and large prompts' waits alike; a queue adds the same to both."""
        costs = [(curve.seconds(sample.size), sample.seconds) for sample in self._recent]
        factor, _ = low_edge(sorted(seconds / cost for cost, seconds in costs))
        on_edge = sorted(cost for cost, seconds in costs if factor / NEAR < seconds / cost < factor * NEAR)
        return len(on_edge) > len(costs) * 2 / 3 and on_edge[-4] > 2 * on_edge[3]

    def _start_from(self, samples: list[Sample], evidence_needed: float = _EVIDENCE_TO_TRUST) -> None:
        self._kept = samples
        self._refit(evidence_needed)
        if self.trusted:
            self._kept = [s for s in self._kept if s.seen or s.seconds < self.curve.seconds(s.size) * FAR]
            self._kept_by_octave = Counter(_octave(sample.size) for sample in self._kept)

    def _refit(self, evidence_needed: float) -> None:
        curve, self.evidence = refine(self.curve, self._kept)
        self.curve, self.trusted = curve, self.evidence >= evidence_needed
        on_curve = [
            (curve.computed_tokens(sample.size), expected)
            for sample in self._kept
            if sample.seconds <= (expected := curve.seconds(sample.size)) * NEAR
        ]
        self._smallest, self._largest = min(on_curve), max(on_curve)


def _octave(size: Size) -> tuple[int, bool]:
    return int(size.new).bit_length(), size.repeated + size.cached > size.new
