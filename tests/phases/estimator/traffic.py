"""Synthetic traffic whose true prefill is known, at the speed of a GPU."""

import random

from tests.phases.estimator.replay import Call
from tests.support.recordings import filler

BYTES_PER_TOKEN = 4
DECODE_STEP = 0.01


def cost(tokens, cached=0):
    return 0.012 + 6e-5 * tokens * (1 + (tokens + 2 * cached) / 40_000)


class Traffic:
    """Builds calls in sending order."""

    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.now = 0.0

    def text(self, tokens):
        return filler(self.rng.random(), tokens * BYTES_PER_TOKEN).encode()

    def size(self, low=100, high=4000):
        return round(low * (high / low) ** self.rng.random())

    def alone(self, count, *, tokens=None, queue=lambda: 0.0, slowdown=1.0, noise=0.03):
        """Calls that never overlap each other, so that any queue is somebody else's doing."""
        calls = []
        for _ in range(count):
            size = tokens or self.size()
            prefill = slowdown * cost(size) * self.rng.lognormvariate(0, noise)
            calls.append(self.call(self.text(size), prefill, queue()))
        return calls

    def call(self, prompt, prefill, queue=0.0):
        first_at = self.now + queue + prefill
        reads = [first_at + n * DECODE_STEP for n in range(4)]
        call = Call(self.now, reads, prefill, prompt, tokens=len(prompt) // BYTES_PER_TOKEN)
        self.now = reads[-1] + 0.05
        return call

    def hosted(self, count, *, sigma, per_second, tokens=None, chunk_gap=0.03):
        """A wait that has nothing to do with size, and streams that have nothing to do with each other."""
        calls = []
        for _ in range(count):
            self.now += self.rng.expovariate(per_second)
            size, wait = tokens or self.size(), 0.5 * self.rng.lognormvariate(0, sigma)
            reads = [self.now + wait]
            for _ in range(self.rng.randint(10, 60)):
                reads.append(reads[-1] + self.rng.expovariate(1 / chunk_gap))
            calls.append(Call(self.now, reads, wait, self.text(size), tokens=size))
        return calls

    def engine(
        self, count, *, per_second, slots=64, budget=10**9, each=10**9, sizes=(100, 4000), outputs=(20, 80)
    ):
        """Continuous batching in order of arrival, with `budget` prompt tokens a step, `each` a prompt."""
        calls, sent = [], self.now
        for _ in range(count):
            sent += self.rng.expovariate(per_second)
            size = self.size(*sizes)
            calls.append(Call(sent, [], 0.0, self.text(size), tokens=size))
        waiting, admitted, now = calls[::-1], [], self.now
        while waiting or admitted:
            if not admitted:
                now = max(now, waiting[-1].sent)
            left, step, emitting = budget, DECODE_STEP, []
            for job in admitted + [None] * slots:
                if job is None:
                    if not (left and waiting and waiting[-1].sent <= now and len(admitted) < slots):
                        break
                    job = {
                        "call": waiting.pop(),
                        "done": 0,
                        "began": now,
                        "outputs": self.rng.randint(*outputs),
                    }
                    admitted.append(job)
                if chunk := min(left, each, job["call"].tokens - job["done"]):
                    step += cost(chunk, job["done"]) - DECODE_STEP
                    job["done"] += chunk
                    left -= chunk
                if job["done"] == job["call"].tokens:
                    emitting.append(job)
            now += step * self.rng.lognormvariate(0, 0.03)
            for position, job in enumerate(emitting):
                call = job["call"]
                call.prefill = call.prefill or now - job["began"]
                call.reads.append(now + position * 5e-5 + self.rng.uniform(0, 5e-4))
            admitted = [job for job in admitted if len(job["call"].reads) < job["outputs"]]
        return calls
