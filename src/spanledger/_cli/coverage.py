"""Says for each installed library whether its calls are counted, flagged or out of our sight."""

from collections.abc import Iterator
from importlib import metadata

from .._config.settings import is_disabled

_COUNTED, _FLAGGED = "counted", "flagged as unmetered"
_UNSEEN = "cannot be seen, but through LangChain or another instrumentor"

_ALWAYS_LISTED = ("openai", "anthropic", "langchain-core", "langchain", "langgraph")
# By distribution: what becomes of its calls, and the instrumentors that this takes.
_LIBRARIES = {
    "openai": (_COUNTED, "openai"),
    "anthropic": (_COUNTED, "anthropic"),
    **dict.fromkeys(("langchain-core", "langchain", "langgraph"), (_COUNTED, "langchain")),
    **dict.fromkeys(
        (
            *("openai-agents", "pydantic-ai-slim", "crewai", "smolagents", "llama-index-core", "autogen-agentchat"),
            *("strands-agents", "google-adk"),
        ),
        ("each run is a turn", "frameworks"),
    ),
    "groq": (_COUNTED, "groq"),
    "litellm": (_COUNTED, "litellm httpx openai"),
    "google-genai": (_COUNTED, "httpx aiohttp"),
    **dict.fromkeys(("ollama", "mistralai", "huggingface-hub", "together", "cerebras-cloud-sdk"), (_COUNTED, "httpx")),
    **dict.fromkeys(("botocore", "aiobotocore"), (_COUNTED, "botocore")),
    **dict.fromkeys(("httpx", "httpx2"), (_COUNTED, "httpx")),
    **{name: (_COUNTED, name) for name in ("aiohttp", "requests", "websockets")},
    **dict.fromkeys(("cohere", "elevenlabs", "deepgram-sdk", "replicate", "fal-client"), (_FLAGGED, "httpx")),
    "voyageai": (_FLAGGED, "requests aiohttp"),
    # These use gRPC, AWS's C runtime or libcurl.
    **dict.fromkeys(("xai-sdk", "google-cloud-aiplatform", "google-generativeai"), (_UNSEEN, "")),
    **dict.fromkeys(("aws-sdk-bedrock-runtime", "curl-cffi", "pycurl"), (_UNSEEN, "")),
}


def of_installed_libraries() -> Iterator[str]:
    for package, (verdict, instrumentors) in _LIBRARIES.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            if package in _ALWAYS_LISTED:
                yield f"{package}: not installed"
            continue
        off = [is_disabled(name) for name in instrumentors.split()]
        if any(off):
            verdict = "partly " * (not all(off)) + "turned off by OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
        yield f"{package}: {version}, {verdict}"
