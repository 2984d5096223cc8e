"""What a backend declares that it can serve, and the one place that turns it into a refusal."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    floats: tuple[str, ...] = ("bfloat16", "float16", "float32")  # every backend serves int8 caches too
    mixes_floats: bool = True  # the cache's float may be another than the queries'
    min_page_size: int = 1
    max_head_dim: int | None = None
    max_group: int | None = None  # query heads per KV head

    def check_cache(self, backend: str, page_size: int, head_dim: int, dtype: np.dtype) -> None:
        if dtype != np.int8:
            self._check_float(backend, dtype)
        if page_size < self.min_page_size:
            _refuse(
                backend, f"needs a page_size of at least {self.min_page_size}, got {page_size}", "Raise it"
            )
        if head_dim > (self.max_head_dim or head_dim):
            _refuse(backend, f"serves a head_dim up to {self.max_head_dim}, got {head_dim}")

    def check_queries(self, backend: str, group: int, dtype: np.dtype, cache_dtype: np.dtype) -> None:
        self._check_float(backend, dtype)
        if not self.mixes_floats and cache_dtype not in (dtype, np.int8):
            _refuse(
                backend, f"cannot attend {dtype} queries to a {cache_dtype} cache", "Use one dtype for both"
            )
        if group > (self.max_group or group):
            _refuse(backend, f"serves up to {self.max_group} query heads per KV head, got {group}")

    def _check_float(self, backend: str, dtype: np.dtype) -> None:
        if dtype.name not in self.floats:
            _refuse(backend, f"does not serve {dtype.name}", f"Use {' or '.join(self.floats)}")


def _refuse(backend: str, reason: str, cure: str | None = None) -> None:
    cure = f"{cure}, or use" if cure else "Use"
    raise ValueError(f"The {backend} backend {reason}. {cure} the xla backend.")
