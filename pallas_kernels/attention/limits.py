"""What a backend declares that it can serve, and the one place that turns it into a refusal."""

import dataclasses

import numpy as np

from pagejax.pallas_kernels.attention.quantize import has_scales
from pagejax.pallas_kernels.gpu import current_card


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    floats: tuple[str, ...] = ("bfloat16", "float16", "float32")  # every backend serves 8-bit caches too
    mixes_floats: bool = True  # the cache's float may be another than the queries'
    min_page_size: int = 1
    max_head_dim: int | None = None  # also of a latent's V
    max_latent_dim: int | None = None
    wide_shared_bytes: int = 0  # what a card must have for a latent, and for heads over 256 wide

    def check_cache(
        self, backend: str, page_size: int, head_dim: int, value_dim: int | None, dtype: np.dtype
    ) -> None:
        if not has_scales(dtype):
            self._check_float(backend, dtype)
        if page_size < self.min_page_size:
            _refuse(
                backend, f"needs a page_size of at least {self.min_page_size}, got {page_size}", "Raise it"
            )
        widths = [("head_dim", head_dim, self.max_head_dim)]
        if value_dim is not None:
            widths = [("latent", head_dim, self.max_latent_dim), ("value_dim", value_dim, self.max_head_dim)]
        for name, width, most in widths:
            if width > (most or width):
                _refuse(backend, f"serves a {name} up to {most}, got {width}")
        is_wide = value_dim is not None or head_dim > 256
        if (
            is_wide
            and self.wide_shared_bytes
            and (card := current_card()).shared_bytes < self.wide_shared_bytes
        ):
            _refuse(
                backend,
                f"needs {self.wide_shared_bytes >> 10} KiB of shared memory for a latent or heads over 256, "
                f"and the {card.kind} has {card.shared_bytes >> 10}",
                "Use the triton backend",
            )

    def check_queries(self, backend: str, dtype: np.dtype, cache_dtype: np.dtype) -> None:
        self._check_float(backend, dtype)
        if not self.mixes_floats and cache_dtype != dtype and not has_scales(cache_dtype):
            _refuse(
                backend, f"cannot attend {dtype} queries to a {cache_dtype} cache", "Use one dtype for both"
            )

    def _check_float(self, backend: str, dtype: np.dtype) -> None:
        if dtype.name not in self.floats:
            _refuse(backend, f"does not serve {dtype.name}", f"Use {' or '.join(self.floats)}")


def _refuse(backend: str, reason: str, cure: str | None = None) -> None:
    cure = f"{cure}, or use" if cure else "Use"
    raise ValueError(f"The {backend} backend {reason}. {cure} the xla backend.")
