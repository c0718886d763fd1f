"""Which provider a host belongs to, by its name in OpenTelemetry's conventions."""

import re

AZURE, BEDROCK, GEMINI, VERTEX = "azure.ai.openai", "aws.bedrock", "gcp.gemini", "gcp.vertex_ai"

_HOSTS = {
    r"(.+\.)?api\.openai\.com": "openai",
    r"api\.anthropic\.com": "anthropic",
    r".+\.(openai|cognitiveservices)\.azure\.(com|us|cn)": AZURE,
    r".+\.(services|inference|models)\.ai\.azure\.com": "azure.ai.inference",
    r"(.+\.)?bedrock-(runtime|mantle)(-fips)?\..+\.(amazonaws\.com|api\.aws)": BEDROCK,
    r"generativelanguage\.googleapis\.com": GEMINI,
    r"(.+-)?aiplatform\.(.+\.)?googleapis\.com": VERTEX,
    r"api\.cohere\.(ai|com)": "cohere",
    r"api\.deepseek\.com": "deepseek",
    r"api\.groq\.com": "groq",
    r"api\.mistral\.ai": "mistral_ai",
    r"api\.perplexity\.ai": "perplexity",
    r"(.+\.)?api\.x\.ai": "x_ai",
    r"api\.cerebras\.ai": "cerebras",
    r"api\.fireworks\.ai": "fireworks",
    r"api\.together\.(ai|xyz)": "together",
    r"(.+\.)?openrouter\.ai": "openrouter",
}


def provider_at(host: str | None) -> str | None:
    return next((name for pattern, name in _HOSTS.items() if re.fullmatch(pattern, host or "")), None)
