"""Paged attention: one entry point, one reference, and a folder for each backend."""

from pagejax.pallas_kernels.attention.api import paged_attention

__all__ = ["paged_attention"]
