"""Which of the installed libraries have their LLM calls traced."""

from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

from .._tap.clients import hook

# Each SDK, with the hooked libraries that it sends through.
_SDKS = {
    **dict.fromkeys(("requests", "boto3"), ("urllib3",)),
    "aiobotocore": ("aiohttp",),
    **dict.fromkeys(("google-genai", "litellm"), ("httpx", "httpx2", "aiohttp")),
    **dict.fromkeys(
        (
            *("openai", "anthropic", "ollama", "groq", "mistralai", "together"),
            *("langchain-openai", "langchain-anthropic", "llama-index-llms-openai"),
            *("pydantic-ai-slim", "openai-agents"),
        ),
        ("httpx", "httpx2"),
    ),
}
_USING_GRPC = ("google-generativeai", "google-cloud-aiplatform")


@dataclass
class Library:
    name: str
    version: str
    status: str
    note: str = ""


def find_libraries() -> list[Library]:
    """Call it after `instrument()`. SDKs are looked up but not imported, since some take many seconds."""
    found = [
        Library(name, release, "hooked" if hook.is_hooked(import_module(name)) else "not hooked")
        for name, release in installed_versions(*hook.PACKAGES).items()
    ]
    unhooked = {library.name for library in found if library.status != "hooked"}
    for name, release in installed_versions(*_SDKS).items():
        found.append(
            Library(name, release, "traced" if unhooked.isdisjoint(_SDKS[name]) else "needs the hook")
        )
    for name, release in installed_versions(*_USING_GRPC).items():
        found.append(Library(name, release, "not traced", "it uses gRPC by default"))
    return found


def installed_versions(*names: str) -> dict[str, str]:
    releases = {}
    for name in names:
        try:
            releases[name] = version(name)
        except PackageNotFoundError:
            continue
    return releases
