"""An app that makes calls while something blocks it for 0.1 to 1 s at random."""

import ctypes
import os
import random
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter as clock

import aiohttp
import anyio
import httpx2
import urllib3

CALLS_AT_ONCE = 4


def hold_the_gil(seconds):
    """As a large `json.loads` or regular expression does. PyDLL does not release it."""
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))


def compute_in_python(seconds):
    """The GIL then changes hands every 5 ms."""
    until = clock() + seconds
    while clock() < until:
        pass


@dataclass
class Scenario:
    runs_on: str  # asyncio, uvloop, trio or threads
    block: object = time.sleep  # on the loop if it is this, and else in a thread
    tls: bool = False
    http2: bool = False
    library: str = "httpx2"  # or aiohttp on a loop, or urllib3 in threads


@dataclass
class App:
    scenario: Scenario
    url: str
    authority: str
    seconds: float
    seed: int
    blocks: list = field(default_factory=list)  # (start, end)
    seen: dict = field(default_factory=dict)  # by model name: when it was sent, its first read, its end

    def run(self):
        self._random, self._until = random.Random(self.seed), clock() + self.seconds
        runs_on = self.scenario.runs_on
        options = {"verify": ssl.create_default_context(cafile=self.authority), "http2": self.scenario.http2}
        with ThreadPoolExecutor(CALLS_AT_ONCE + 1) as threads:
            work = [] if self.scenario.block is time.sleep else [threads.submit(self._block_in_thread)]
            if self.scenario.library == "urllib3":
                list(threads.map(self._call_with_urllib3, [urllib3.PoolManager()] * CALLS_AT_ONCE))
            elif runs_on == "threads":
                with httpx2.Client(**options) as client:
                    list(threads.map(self._call, [client] * CALLS_AT_ONCE))
            elif runs_on == "trio":
                anyio.run(self._main, options, backend="trio")
            else:
                anyio.run(self._main, options, backend_options={"use_uvloop": runs_on == "uvloop"})
            for each in work:
                each.result()

    def _jobs(self):
        """One call in four is not streamed."""
        pick = self._random
        while clock() < self._until:
            job = {"model": os.urandom(8).hex(), "stream": pick.random() < 0.75, "messages": []}
            job |= {"wait": pick.uniform(0.03, 0.4), "pace": pick.uniform(0.01, 0.04)}
            times = self.seen[job["model"]] = [clock()]
            yield job | {"tokens": pick.choice([5, 20, 50, 100])}, times
            times[2:] = [clock()]

    def _call(self, client):
        for job, times in self._jobs():
            with client.stream("POST", self.url, json=job) as response:
                times.extend(clock() for _ in response.iter_bytes())

    async def _acall(self, client):
        for job, times in self._jobs():
            async with client.stream("POST", self.url, json=job) as response:
                times.extend([clock() async for _ in response.aiter_bytes()])

    def _call_with_urllib3(self, pools):
        for job, times in self._jobs():
            response = pools.request("POST", self.url, json=job, preload_content=False)
            times.extend(clock() for _ in response.stream())

    async def _call_with_aiohttp(self, session):
        for job, times in self._jobs():
            async with session.post(self.url, json=job) as response:
                times.extend([clock() async for _ in response.content.iter_any()])

    async def _main(self, options):
        if self.scenario.library == "aiohttp":
            client, call = aiohttp.ClientSession(), self._call_with_aiohttp
        else:
            client, call = httpx2.AsyncClient(**options), self._acall
        async with client, anyio.create_task_group() as tasks:
            for _ in range(CALLS_AT_ONCE):
                tasks.start_soon(call, client)
            while self.scenario.block is time.sleep and clock() < self._until:
                await anyio.sleep(self._random.expovariate(1))
                self._block()

    def _block_in_thread(self):
        while clock() < self._until:
            time.sleep(self._random.expovariate(1))
            self._block()

    def _block(self):
        began_at = clock()
        self.scenario.block(self._random.uniform(0.1, 1))
        self.blocks.append((began_at, clock()))
