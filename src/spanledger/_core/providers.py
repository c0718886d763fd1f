"""Maps a host to its provider, under the name that OpenTelemetry's conventions give that provider."""

import re
from functools import lru_cache

AZURE = "azure.ai.openai"
BEDROCK = "aws.bedrock"
GEMINI = "gcp.gemini"
VERTEX = "gcp.vertex_ai"

_PROVIDER_BY_HOST = {
    r"(.+\.)?api\.openai\.com": "openai",
    r"api\.anthropic\.com": "anthropic",
    r".+\.(openai|cognitiveservices)\.azure\.(com|us|cn)": AZURE,
    r".+\.(services|inference|models)\.ai\.azure\.com": "azure.ai.inference",
    r"(.+\.)?bedrock-(runtime|mantle)(-fips)?\..+\.(amazonaws\.com|api\.aws)": BEDROCK,
    r"generativelanguage\.(mtls\.)?googleapis\.com": GEMINI,
    r"(.+-)?aiplatform\.(.+\.)?googleapis\.com": VERTEX,
    r"api\.cohere\.(ai|com)": "cohere",
    r"api\.deepseek\.com": "deepseek",
    r"api\.groq\.com": "groq",
    r"api\.(\w+\.)?mistral\.ai": "mistral_ai",
    r"api\.perplexity\.ai": "perplexity",
    r"(.+\.)?api\.x\.ai": "x_ai",
    r"api\.cerebras\.ai": "cerebras",
    r"api\.fireworks\.ai": "fireworks",
    r"api\.together\.(ai|xyz)": "together",
    r"api\.typesafe\.ai": "typesafe",
    r"(.+\.)?openrouter\.ai": "openrouter",
}

# These hosts bill for models too, but we have no name for their providers. A call to one of them in OpenAI's or
# Anthropic's protocol has the protocol's name as its provider.
_OTHER_MODEL_HOSTS = r"""
    (router|api-inference)\.huggingface\.co | ollama\.com | claude\.googleapis\.com | codestral\.mistral\.ai
    | bedrock-agent-runtime\..+\.amazonaws\.com | ai-gateway\.vercel\.sh | open\.bigmodel\.cn | fal\.run | .+\.fal\.run
    | api\.(.+\.)?elevenlabs\.io | api\.(voyageai|deepinfra|deepgram|assemblyai|replicate|ai21|minimaxi)\.com
    | api\.(jina|stability|moonshot|sambanova|novita|cartesia|bfl|meta|z)\.ai | api\.minimax\.io | api\.moonshot\.cn
    | api\.parasail\.io | aws-external-anthropic\..+\.api\.aws
    | (.+\.)?dashscope(-intl)?\.aliyuncs\.com | .+\.maas\.aliyuncs\.com
"""
_MODEL_HOST = re.compile("|".join((*_PROVIDER_BY_HOST, _OTHER_MODEL_HOSTS)), re.VERBOSE)

BASE_URL_VARIABLES = (
    "OPENAI_BASE_URL", "OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE", "ANTHROPIC_BASE_URL",
    "ANTHROPIC_API_BASE", "ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL", "GOOGLE_GEMINI_BASE_URL",
    "GOOGLE_VERTEX_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "GROQ_BASE_URL", "LITELLM_PROXY_API_BASE",
    "OLLAMA_HOST",
)  # fmt: skip
"""The environment variables with which the providers' clients are sent to another server."""

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")

GATEWAY_FORMATS = (
    "openai_chat", "openai_completions", "openai_responses", "openai_embeddings", "anthropic_messages", "gemini",
    "bedrock_converse", "ollama", "unmetered", "none",
)  # fmt: skip
"""The formats that the `routes` setting can give to a route."""


@lru_cache(maxsize=1024)
def is_model_host(host: str) -> bool:
    """Return whether `host` is known to bill for models."""
    return _MODEL_HOST.fullmatch(host) is not None


def provider_at(host: str | None) -> str | None:
    """Return the name of the provider that `host` belongs to, or None if we have no name for it."""
    for pattern, provider in _PROVIDER_BY_HOST.items():
        if re.fullmatch(pattern, host or ""):
            return provider
    return None
