"""Ask a server what it serves and what it is."""

from typing import Any

import anyio
import httpx

from ..._wire.values import dig, loads, objects, text
from .address import Address
from .errors import LoadError, explain_exception, explain_status

_TIMEOUT_SECONDS = 10.0
_VERSIONS = {
    "vllm": ("/version", "version"),
    "llama.cpp": ("/props", "build_info"),
    "ollama": ("/api/version", "version"),
    "sglang": ("/get_server_info", "version"),
    "tgi": ("/info", "version"),
}


async def list_models(address: Address) -> list[str]:
    """Those that can chat, as far as their names tell."""
    listing = await _get(address, address.url("/models"))
    entries = objects(listing if type(listing) is list else dig(listing, "data"))
    names = (entry.get("id") for entry in entries)
    return [name for name in names if type(name) is str and name and "embed" not in name.lower()]


async def engine_version(address: Address, engine: str | None) -> str | None:
    if engine not in _VERSIONS:
        return None
    path, key = _VERSIONS[engine]
    try:
        return text(dig(await _get(address, address.engine_url(path)), key))
    except LoadError:  # a gateway seldom passes these on
        return None


async def _get(address: Address, url: httpx.URL) -> Any:
    try:
        with anyio.fail_after(_TIMEOUT_SECONDS):
            async with address.client() as client:
                response = await client.get(url)
    except (httpx.HTTPError, OSError) as error:
        raise explain_exception(error, address) from None
    if not response.is_success:
        raise explain_status(response.status_code, response.content, address, None)
    return loads(response.content)
