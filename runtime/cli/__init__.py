"""The `pagejax` binary: one module per command."""
