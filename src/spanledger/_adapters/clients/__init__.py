"""The one seam on which the OpenAI and Anthropic clients are traced."""
