"""Keep one server's cost curve: which calls to fit it to, and when to give it up."""

from collections import Counter, deque
from math import dist, exp, inf, log, sqrt
from statistics import fmean, median

from .constants import EXTRAPOLATION_POWER, FAR, KEPT_CALLS, MAX_EXTRAPOLATION, MIN_CALLS, NOISE, RECENT_CALLS
from .cost_curve import CostSample, Curve, Size, agreement, improve


class CostFit:
    """A curve that stands on the first few calls of each size, so that no overload can wear it away.

    It starts over from the recent calls when several are too fast for it, or when the engine is slower.
    """

    def __init__(self) -> None:
        self.curve: Curve | None = None
        self.sharpness = 0.0  # calls that speak for an edge, less those against: the samples, then later ones
        self.scatter = inf  # two standard deviations of the samples, as a factor; inf while they are few
        self.queued_in_a_row = 0  # calls far beyond that scatter
        self._on_curve = [1.0]  # the tokens of the samples that did not queue, in order
        self._recent: deque[CostSample] = deque(maxlen=RECENT_CALLS)
        self._kept: list[CostSample] = []
        self._kept_by_size: Counter[tuple[int, bool]] = Counter()
        self._too_fast = 0.0  # calls below the curve, less the one in MIN_CALLS that may be by chance
        self._too_slow = 0  # in a row

    @property
    def is_sharp(self) -> bool:
        """Whether the edge is more than chance, which gets more tries as calls go by."""
        # No call agrees in full, so MIN_CALLS of them on the curve count for about one less.
        return self.sharpness >= max(MIN_CALLS - 1, len(self._recent) / MIN_CALLS)

    def is_too_large(self, curve: Curve, size: Size) -> bool:
        return curve.tokens(size) > self._on_curve[-1] * MAX_EXTRAPOLATION

    def most(self, curve: Curve, size: Size, missed: float) -> float:
        """The most that a prompt could cost, its own noise aside: the curve's shape and level may be off."""
        tokens = curve.tokens(size)
        known = self._on_curve
        nearest = min(max(tokens, known[0]), known[-1])
        shape_error = min(
            exp(abs(log(tokens / nearest)) * EXTRAPOLATION_POWER), curve.steepest(nearest, tokens)
        )
        level_error = exp(log(NOISE) / len(known))  # one call's noise, which more calls even out
        return curve.seconds(size, missed) * shape_error * level_error

    def learn(self, sample: CostSample) -> None:
        self._recent.append(sample)
        curve = self.curve
        size = sample.size
        if curve is None:
            self._start_over()
            return
        ratio = sample.seconds / curve.seconds(size)
        has_queued = ratio > FAR and sample.seconds > self.most(curve, size, missed=inf) * FAR * self.scatter
        self.queued_in_a_row = self.queued_in_a_row + 1 if has_queued else 0
        self.sharpness = min(max(self.sharpness + agreement(log(ratio)), -MIN_CALLS), RECENT_CALLS)
        self._too_fast = self._too_fast + 1 if ratio < 1 / NOISE else max(0, self._too_fast - 1 / MIN_CALLS)
        self._too_slow = self._too_slow + 1 if ratio > NOISE else 0
        is_slow = self._too_slow and self._too_slow % RECENT_CALLS == 0
        if self._too_fast >= MIN_CALLS or (is_slow and self._engine_slowed(curve)):
            self._start_over()
        elif not has_queued and self._kept_by_size[_size_class(size)] < KEPT_CALLS:
            self._kept_by_size[_size_class(size)] += 1
            self._kept.append(sample)
            # Refitting is dear, so do it each time that the samples of a size double.
            has_doubled = self._kept_by_size[_size_class(size)].bit_count() == 1
            if has_doubled or len(self._kept) <= KEPT_CALLS or ratio < 1 / NOISE:
                self._refit()

    def _engine_slowed(self, curve: Curve) -> bool:
        """A slower engine multiplies the waits, and slows decoding as much. A queue adds to them."""
        pairs = [(curve.seconds(sample.size), sample.seconds) for sample in self._recent]
        factor = median(seconds / cost for cost, seconds in pairs)
        delay = median(seconds - cost for cost, seconds in pairs)
        misfit_if_slower = median(abs(log(seconds / (cost * factor))) for cost, seconds in pairs)
        misfit_if_queued = median(abs(log(seconds / (cost + delay))) for cost, seconds in pairs)
        pace_before, pace = (median(sample.pace for sample in each) for each in (self._kept, self._recent))
        decoding_slowed = 0 < pace_before * factor < pace * NOISE
        sizes_show_it = misfit_if_slower * FAR < misfit_if_queued
        return misfit_if_slower < log(NOISE) and (decoding_slowed or sizes_show_it)

    def _start_over(self) -> None:
        self._kept = list(self._recent)
        self._kept_by_size = Counter(_size_class(sample.size) for sample in self._kept)
        self._too_fast = self._too_slow = 0
        self._refit()

    def _refit(self) -> None:
        curve, logs = improve(self.curve or Curve(), self._kept)
        self.curve = curve
        self.sharpness = sum(map(agreement, logs))
        self._on_curve = sorted(
            curve.tokens(each.size) for each, at in zip(self._kept, logs, strict=True) if at < log(NOISE)
        )
        if len(logs) >= MIN_CALLS:
            self.scatter = exp(2 * dist(logs, [fmean(logs)] * len(logs)) / sqrt(len(logs) - 1))


def _size_class(size: Size) -> tuple[int, bool]:
    """The class of a size: its power of two, and whether most of the prompt may have been cached."""
    return int(size.new).bit_length(), size.repeated + size.cached > size.new
