"""The OpenAI and Anthropic clients, which Stainless generates from one design."""
