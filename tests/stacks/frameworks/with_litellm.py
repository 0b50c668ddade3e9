import litellm

from . import MAX_TOKENS, MODEL, QUESTION

# So the async calls pass through two hooked libraries: httpx, and aiohttp as its transport.
assert not litellm.disable_aiohttp_transport


def options(base_url, headers, provider="openai"):
    return {
        "api_base": base_url,
        "api_key": "unused",
        "model": f"{provider}/{MODEL}",
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": MAX_TOKENS,
        "extra_headers": headers,
    }


def completion(*server):
    return litellm.completion(**options(*server)).choices[0].message.content


def stream(*server):
    chunks = litellm.completion(**options(*server), stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


async def acompletion(*server):
    return (await litellm.acompletion(**options(*server))).choices[0].message.content


async def astream(*server):
    chunks = await litellm.acompletion(**options(*server), stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


# This provider goes through LiteLLM's own HTTP code instead of the openai SDK.
def stream_hosted_vllm(*server):
    return stream(*server, "hosted_vllm")


async def astream_hosted_vllm(*server):
    return await astream(*server, "hosted_vllm")


CALLS = [completion, stream, stream_hosted_vllm, acompletion, astream, astream_hosted_vllm]
