"""Tokens, chat prompts, tool calls and grammars. Imports no JAX."""
