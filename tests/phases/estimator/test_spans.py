"""The estimator as a user meets it: one worker's calls through `instrument()`, on a clock of our own."""

import random
import sys
import time

import httpx
import pytest

from otel_prefilltap import instrument
from tests.phases.estimator.traffic import cost
from tests.support.server import DONE, FINISH, delta, event, token
from tests.support.spans import Spans

OWN_SERVER, HOSTED = "http://127.0.0.1/v1/chat/completions", "https://api.openai.com/v1/chat/completions"
ROLE = delta(role="assistant", content="")
VLLM_ROLE = event(choices=[{"delta": {"role": "assistant"}}], prompt_token_ids=None)
STEP = 0.01


class Worker:
    """Its calls never overlap, and a mock answers them: nothing is sent."""

    def __init__(self, monkeypatch):
        self.now, self.rng, self.spans = 1000.0, random.Random(0), Spans()
        self.client = httpx.Client(transport=httpx.MockTransport(self._answer))
        instrument(tracer_provider=self.spans.provider)
        for name, module in list(sys.modules.items()):
            for alias in ("clock", "perf_counter"):
                if name.startswith("otel_prefilltap") and getattr(module, alias, None) is time.perf_counter:
                    monkeypatch.setattr(module, alias, lambda: self.now)

    def call(self, tokens, wait, *, url=OWN_SERVER, role=ROLE, lump=1):
        self._reads = [(wait, role + token() * lump), *[(STEP, token())] * 8, (0.0, FINISH + DONE)]
        self.now += STEP
        messages = [{"role": "user", "content": self.rng.randbytes(2 * tokens).hex()}]
        self.client.post(url, json={"model": "m", "stream": True, "messages": messages})
        tree = self.spans.tree()
        self.spans.exporter.clear()
        return tree

    def calm(self, calls, **options):
        sizes = [self.rng.randint(100, 4000) for _ in range(calls)]
        return [self.call(size, cost(size) * self.rng.gauss(1, 0.03), **options) for size in sizes]

    def _answer(self, request):
        def body():
            for seconds, read in self._reads:
                self.now += seconds
                yield read

        return httpx.Response(200, content=body())


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def sources(trees):
    return [tree["prefilltap.source"] for tree in trees]


def test_a_calm_start_is_unknown_and_then_has_no_queue(worker):
    trees = worker.calm(20)

    assert sources(trees[:3]) == ["unknown"] * 3
    assert sources(trees[8:]) == ["estimated"] * 12
    assert max(tree.seconds("queue") for tree in trees) < 1e-6


def test_a_long_overload_by_other_workers_stays_queue(worker):
    worker.calm(12)

    trees = [worker.call(1000, cost(1000) + 2.0) for _ in range(400)]

    assert [tree.seconds("queue") for tree in trees] == [pytest.approx(2.0, abs=0.01)] * 400


@pytest.mark.parametrize(("role", "source"), [(VLLM_ROLE, "estimated"), (ROLE, "unknown")])
def test_only_a_known_engine_is_split_after_one_calm_call(worker, role, source):
    worker.call(1000, cost(1000), role=role)

    assert sources([worker.call(1000, 4 * cost(1000), role=role)]) == [source]


@pytest.mark.parametrize("sigma", [0.3, 1.0])
def test_a_providers_noise_gives_no_queue(worker, sigma):
    waits = [0.5 * worker.rng.lognormvariate(0, sigma) for _ in range(200)]

    trees = [worker.call(worker.rng.randint(100, 4000), wait, url=HOSTED) for wait in waits]

    assert set(sources(trees)) == {"unknown"}


@pytest.mark.parametrize(("lump", "source"), [(6, "estimated"), (200, "unknown")])
def test_a_first_lump_spoils_the_split_only_if_it_hides_much_of_the_wait(worker, lump, source):
    worker.calm(12)

    tree = worker.call(1000, 2.0, lump=lump)

    assert (tree["prefilltap.buffered"], tree["prefilltap.source"]) == (True, source)
