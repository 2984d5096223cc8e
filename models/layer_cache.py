"""What a layer keeps of the tokens that it has seen. The engine sizes and fills its cache from this alone."""

import dataclasses
import numbers
from collections.abc import Sequence

from jax.typing import DTypeLike

from pagejax.models.sharding import Axes


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedKV:
    """K and V in pages. With a `window`, only those of that many tokens are kept, the newest included."""

    num_kv_heads: int
    head_dim: int
    window: int | None = None

    def __post_init__(self) -> None:
        if self.window is not None and not (isinstance(self.window, numbers.Integral) and self.window > 0):
            raise ValueError(f"window must be a positive integer or None, got {self.window!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedLatent:
    """One vector of each token, which is every head's K. Its first `value_dim` columns are V."""

    width: int
    value_dim: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedKV:
    """Nothing: the layer reads the pages of an earlier one."""

    layer: int


@dataclasses.dataclass(frozen=True)
class StateArray:
    """One array of one sequence's state. It starts as zeros."""

    shape: tuple[int, ...]
    dtype: DTypeLike | None = None  # the model's by default
    axes: Axes = ()  # logical, as of a weight; replicated by default


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentState:
    """Arrays whose size does not depend on the number of tokens. The layer calls `recur`."""

    arrays: tuple[StateArray, ...]


Paged = PagedKV | PagedLatent
LayerCache = Paged | SharedKV | RecurrentState


def window_of(cache: Paged) -> int | None:
    return cache.window if isinstance(cache, PagedKV) else None


def pages_read_by(
    caches: Sequence[LayerCache], layer: int, writes: bool, sliding_window: int | None
) -> tuple[int, Paged]:
    """The layer whose pages a call of `attend` reads, if the call is one that its cache allows."""
    own = _cache_of(caches, layer)
    if isinstance(own, RecurrentState):
        raise ValueError(f"Layer {layer} keeps a RecurrentState, so it calls recur and not attend.")
    if writes == isinstance(own, SharedKV):
        wanted = "None for k and v" if writes else "its k"
        raise ValueError(f"Layer {layer} declares a {type(own).__name__}, so it must give attend {wanted}.")
    owner = own.layer if isinstance(own, SharedKV) else layer
    if not 0 <= owner <= layer or not isinstance(pages := caches[owner], Paged):
        raise ValueError(f"Layer {layer} shares the KV of layer {owner}, which is no earlier one with pages.")
    if (kept := window_of(pages)) and (sliding_window or kept + 1) > kept:
        raise ValueError(
            f"Layer {layer} attends with {sliding_window=}, but its cache keeps a window of {kept} tokens."
        )
    return owner, pages


def state_of(caches: Sequence[LayerCache], layer: int) -> RecurrentState:
    if not isinstance(state := _cache_of(caches, layer), RecurrentState):
        raise ValueError(f"Layer {layer} calls recur, but layer_caches gives it a {type(state).__name__}.")
    return state


def _cache_of(caches: Sequence[LayerCache], layer: int) -> LayerCache:
    if not 0 <= layer < len(caches):
        raise ValueError(f"There is no layer {layer}: the model declares the caches of {len(caches)}.")
    return caches[layer]
