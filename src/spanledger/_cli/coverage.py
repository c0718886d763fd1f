"""Says for each installed library whether spanledger counts its calls, only flags them, or cannot see them."""

from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from .._config.settings import is_disabled

_COUNTED = "counted"
_FLAGGED = "flagged as unmetered"
_RUNS_ARE_TURNS = "each run is a turn"
_HOST_NAMED = "flagged by its host, and counted only through LangChain or another instrumentor"
_UNSEEN = "cannot be seen, but through LangChain or another instrumentor"
_TURNED_OFF = "turned off by OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"


class _Coverage(NamedTuple):
    """What spanledger does with a library's calls, and which of its instrumentors have to be on for that."""

    description: str
    instrumentors: tuple[str, ...] = ()


_COVERAGE_BY_DISTRIBUTION = {
    "openai": _Coverage(_COUNTED, ("openai",)),
    "anthropic": _Coverage(_COUNTED, ("anthropic",)),
    "langchain-core": _Coverage(_COUNTED, ("langchain",)),
    "langchain": _Coverage(_COUNTED, ("langchain",)),
    "langgraph": _Coverage(_COUNTED, ("langchain",)),
    "openai-agents": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "pydantic-ai-slim": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "crewai": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "smolagents": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "llama-index-core": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "autogen-agentchat": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "strands-agents": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "google-adk": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "agent-framework-core": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "agno": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "dspy": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "haystack-ai": _Coverage(f"{_RUNS_ARE_TURNS}, from release 3.1", ("frameworks",)),
    "hermes-agent": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "inspect-ai": _Coverage(_RUNS_ARE_TURNS, ("frameworks",)),
    "groq": _Coverage(_COUNTED, ("groq",)),
    "litellm": _Coverage(_COUNTED, ("litellm", "httpx", "openai")),
    "google-genai": _Coverage(_COUNTED, ("httpx", "aiohttp")),
    "ollama": _Coverage(_COUNTED, ("httpx",)),
    "mistralai": _Coverage(_COUNTED, ("httpx",)),
    "huggingface-hub": _Coverage(_COUNTED, ("httpx",)),
    "together": _Coverage(_COUNTED, ("httpx",)),
    "cerebras-cloud-sdk": _Coverage(_COUNTED, ("httpx",)),
    "botocore": _Coverage(_COUNTED, ("botocore",)),
    "aiobotocore": _Coverage(_COUNTED, ("botocore",)),
    "httpx": _Coverage(_COUNTED, ("httpx",)),
    "httpx2": _Coverage(_COUNTED, ("httpx",)),
    "aiohttp": _Coverage(_COUNTED, ("aiohttp",)),
    "requests": _Coverage(_COUNTED, ("requests",)),
    "urllib3": _Coverage(_COUNTED, ("http_client",)),
    "websockets": _Coverage(_COUNTED, ("websockets",)),
    "lm15": _Coverage(_COUNTED, ("lm15",)),
    "cohere": _Coverage(_FLAGGED, ("httpx",)),
    "elevenlabs": _Coverage(_FLAGGED, ("httpx",)),
    "deepgram-sdk": _Coverage(_FLAGGED, ("httpx",)),
    "replicate": _Coverage(_FLAGGED, ("httpx",)),
    "fal-client": _Coverage(_FLAGGED, ("httpx",)),
    "voyageai": _Coverage(_FLAGGED, ("requests", "aiohttp")),
    # These send their requests through gRPC or libcurl.
    "xai-sdk": _Coverage(_HOST_NAMED, ("unseen",)),
    "google-cloud-aiplatform": _Coverage(_HOST_NAMED, ("unseen",)),
    "google-generativeai": _Coverage(_HOST_NAMED, ("unseen",)),
    "curl-cffi": _Coverage(_HOST_NAMED, ("unseen",)),
    "pycurl": _Coverage(_HOST_NAMED, ("unseen",)),
    # This sends its requests through AWS's C runtime.
    "aws-sdk-bedrock-runtime": _Coverage(_UNSEEN),
}
_LISTED_EVEN_IF_MISSING = ("openai", "anthropic", "langchain-core", "langchain", "langgraph")


def describe_installed_libraries() -> Iterator[str]:
    """Yield a line for each known library that is installed, with its version and what happens to its calls."""
    for distribution, coverage in _COVERAGE_BY_DISTRIBUTION.items():
        try:
            version = metadata.version(distribution)
        except metadata.PackageNotFoundError:
            if distribution in _LISTED_EVEN_IF_MISSING:
                yield f"{distribution}: not installed"
            continue
        yield f"{distribution}: {version}, {_describe(coverage)}"


def _describe(coverage: _Coverage) -> str:
    disabled = [name for name in coverage.instrumentors if is_disabled(name)]
    if not disabled:
        return coverage.description
    if len(disabled) < len(coverage.instrumentors):
        return f"partly {_TURNED_OFF}"
    return _TURNED_OFF
