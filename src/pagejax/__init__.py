"""pagejax: an LLM inference runtime for JAX."""
