"""The grouped product of a mixture of experts: one entry point, one reference, and a file per backend."""

from pagejax.pallas_kernels.matmul.grouped.api import grouped_matmul

__all__ = ["grouped_matmul"]
