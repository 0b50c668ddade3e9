"""The demo's three tenants: two chat steadily, and one sends bursts of long prompts."""

import asyncio
import random
from contextlib import suppress
from time import monotonic

import httpx
import openai

from .._telemetry.tenants import tenant

CHATTERS = ("acme", "initech")
BURSTER = "globex"
# The SDK lets through a chunk that is not JSON and, in some releases, a connection that breaks midway.
FAILURES = (openai.APIError, httpx.HTTPError, ValueError)

_USERS_PER_CHATTER = 2
_BURST_CALLS = 6
_WORDS = ("river", "market", "letter", "garden", "engine", "window", "winter", "report", "bridge", "coffee")


async def ask(client: openai.AsyncOpenAI, model: str, *, words: int, max_tokens: int) -> None:
    # Random from the first word on, or a real server would answer from its prefix cache.
    prompt = " ".join([*random.choices(_WORDS, k=words), "\nWrite a story with these words."])
    stream = await client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    async for _ in stream:
        pass


async def send_traffic(client: openai.AsyncOpenAI, model: str, *, seconds: float) -> None:
    """Start calls for `seconds`. Every user waits for a reply, so a slow server just gets fewer."""
    ends_at_s = monotonic() + seconds

    async def call(name: str, words: int, max_tokens: int) -> None:
        with tenant(name), suppress(*FAILURES):  # a failed call is in the report
            await ask(client, model, words=words, max_tokens=max_tokens)

    async def pause(duration_s: float) -> bool:
        await asyncio.sleep(min(duration_s, ends_at_s - monotonic()))
        return monotonic() < ends_at_s

    async def chat(name: str) -> None:
        while await pause(random.uniform(0.05, 0.35)):
            await call(name, random.randint(15, 50), 20)

    async def burst() -> None:
        while await pause(min(2, seconds / 3)):
            await asyncio.gather(*(call(BURSTER, random.randint(500, 700), 8) for _ in range(_BURST_CALLS)))

    await asyncio.gather(burst(), *(chat(name) for name in CHATTERS * _USERS_PER_CHATTER))
