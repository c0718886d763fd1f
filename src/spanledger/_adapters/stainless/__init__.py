"""Meters the clients of OpenAI, Anthropic and Groq, which Stainless generates from one design."""
