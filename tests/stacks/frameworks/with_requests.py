"""Plain requests and aiohttp. Under opentelemetry-instrument, requests has an instrumentor of its own too."""

import aiohttp
import requests

from . import MAX_TOKENS, MODEL, QUESTION


def options(base_url, headers, **more):
    body = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": MAX_TOKENS}
    return {"url": f"{base_url}/chat/completions", "headers": headers, "json": body | more}


def post(*server):
    return requests.post(**options(*server)).json()["choices"]


def stream(*server):
    with requests.post(**options(*server, stream=True), stream=True) as response:
        return list(response.iter_lines())


async def apost(*server):
    async with aiohttp.request("POST", **options(*server)) as response:
        return (await response.json())["choices"]


async def astream(*server):
    async with aiohttp.request("POST", **options(*server, stream=True)) as response:
        return [line async for line in response.content]


CALLS = [post, stream, apost, astream]
