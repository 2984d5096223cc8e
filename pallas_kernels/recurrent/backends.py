"""Which platform's own kernels a recurrent layer gets. Each is imported late, since no JAX has them all."""

import importlib
from collections.abc import Iterator
from types import ModuleType

from pagejax.pallas_kernels.gpu import DIALECTS, attention_backend, preferred_dialect, why_unusable


def pallas_backends(platform: str | None, interpret: object) -> Iterator[ModuleType]:
    """Best first. They follow `gpu.attention_backend`, on a CPU too if they are to be interpreted."""
    chosen = attention_backend.value
    if platform is None or chosen == "xla":
        return
    if platform == "tpu" or (interpret and chosen == "tpu"):
        names = ["tpu"]
    elif platform in ("gpu", "cuda") or (interpret and chosen in DIALECTS):
        first = chosen if chosen in DIALECTS else preferred_dialect()
        names = [name for name in DIALECTS[DIALECTS.index(first) :] if not why_unusable(name)]
    else:
        return
    for name in names:
        yield importlib.import_module(f"{__package__}.{name}")
