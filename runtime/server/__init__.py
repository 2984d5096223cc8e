"""The OpenAI-compatible HTTP server behind `pagejax serve`."""
