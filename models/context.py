"""How a layer reaches other tokens: `attend` and `recur`, and their dense forms, for training."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pagejax.models.layer_cache import LayerCache, PagedLatent, pages_read_by, state_of
from pagejax.models.layers.dense import soft_capped
from pagejax.models.sharding import Axes
from pagejax.pallas_kernels.ragged import expand_counts
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch

Pools = tuple[jax.Array, ...]  # [slots, *shape] for each array of a RecurrentState


class Site(NamedTuple):
    """What a recurrence may choose its kernel by."""

    platform: str | None = None  # None in the dense forward, which must be differentiable
    decode_only: bool = False  # no sequence has more than one token
    interpret: bool = False


Recurrence = Callable[..., tuple[jax.Array, Pools]]
"""`(pools, batch: RecurrentBatch, site: Site, *inputs) -> (output [tokens, ...], pools)`, on one shard."""


class Attend(Protocol):
    """All that mixes tokens. Each layer of a model makes one call: of this, or of its `recur`."""

    def __call__(
        self,
        layer: int,
        q: jax.Array,  # [tokens, heads, head_dim]
        k: jax.Array | None,  # [tokens, kv_heads, head_dim]; None with a SharedKV
        v: jax.Array | None,  # likewise; None with a PagedLatent too
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        soft_cap: float | None = None,
        sinks: jax.Array | None = None,  # [heads]
    ) -> jax.Array:
        """Causal attention over each token's own sequence: [tokens, heads, the width of V]."""

    def recur(
        self,
        layer: int,
        fn: Recurrence,
        *inputs: jax.Array,
        in_axes: Sequence[Axes] | None = None,
        out_axes: Axes = ("tokens",),
    ) -> jax.Array:
        """Runs `fn` over each sequence's tokens, from the state that its earlier ones left.

        `in_axes` has the leading logical axes of each input: `("tokens",)` by default, `()` for a weight that
        is not sharded. Layers that pass the same `fn` share one trace.
        """


@dataclasses.dataclass(frozen=True, eq=False)  # hashable, as the function that it stands for is
class StepContext:
    """The engine's `Attend`, with what else a layer may want to know of the step."""

    attend: Callable[..., jax.Array]
    recur: Callable[..., jax.Array]
    is_live: jax.Array  # bool [tokens]; the rest pads the bucket

    def __call__(
        self, layer: int, q: jax.Array, k: jax.Array | None, v: jax.Array | None, **options: Any
    ) -> jax.Array:
        return self.attend(layer, q, k, v, **options)


def token_by_token(step: Callable[..., tuple[tuple[jax.Array, ...], jax.Array]]) -> Recurrence:
    """The plainest recurrence, a loop. `step(state, *inputs) -> (state, output)` sees one token."""

    def run(pools: Pools, batch: RecurrentBatch, site: Site, *inputs: jax.Array) -> tuple[jax.Array, Pools]:
        seqs, indices, num_live = expand_counts(batch.query_lens(), len(inputs[0]))
        reads = jnp.where(indices == 0, batch.read_slots[seqs], batch.write_slots[seqs])
        writes = jnp.where(jnp.arange(len(seqs)) < num_live, batch.write_slots[seqs], len(pools[0]))

        def one_token(pools: Pools, token: tuple[jax.Array, ...]) -> tuple[Pools, jax.Array]:
            read, write, *own = token
            state, out = step(tuple(jnp.where(read == NEW_SEQUENCE, 0, pool[read]) for pool in pools), *own)
            pairs = zip(pools, state, strict=True)
            return tuple(pool.at[write].set(new.astype(pool.dtype), mode="drop") for pool, new in pairs), out

        pools, out = jax.lax.scan(one_token, pools, (reads, writes, *inputs))
        return out, pools

    return run


def input_axes(inputs: Sequence[jax.Array], in_axes: Sequence[Axes] | None) -> tuple[Axes, ...]:
    if in_axes is not None and len(in_axes) != len(inputs):
        raise ValueError(f"recur got {len(inputs)} inputs, but in_axes for {len(in_axes)}.")
    return (("tokens",),) * len(inputs) if in_axes is None else tuple(map(tuple, in_axes))


class DenseContext:
    """The `Attend` of a [batch, length] rectangle of tokens, whose rows are whole sequences."""

    def __init__(
        self, caches: Sequence[LayerCache], positions: jax.Array, mask: jax.Array, dtype: DTypeLike
    ) -> None:
        self._caches, self._mask, self._dtype = caches, mask, dtype
        self._distance = positions[:, :, None] - positions[:, None, :]
        self._causal = (self._distance >= 0) & mask[:, None, :]
        self._written: dict[int, tuple[jax.Array, jax.Array]] = {}

    def __call__(
        self,
        layer: int,
        q: jax.Array,
        k: jax.Array | None,
        v: jax.Array | None,
        *,
        scale: float | None = None,
        sliding_window: int | None = None,
        soft_cap: float | None = None,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        owner, cache = pages_read_by(self._caches, layer, k is not None, sliding_window)
        if k is not None:
            if (v is None) != isinstance(cache, PagedLatent):
                raise ValueError(f"Layer {layer} must give None for v if and only if it keeps a PagedLatent.")
            values = k[..., : cache.value_dim] if isinstance(cache, PagedLatent) else v
            assert values is not None
            self._written[layer] = k, values
        k, v = (x.reshape(*self._mask.shape, *x.shape[1:]) for x in self._written[owner])
        grouped = q.reshape(*k.shape[:3], -1, q.shape[-1])
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
        scores = soft_capped(scores * (q.shape[-1] ** -0.5 if scale is None else scale), soft_cap)
        visible = self._causal if sliding_window is None else self._causal & (self._distance < sliding_window)
        scores = jnp.where(visible[:, None, None], scores, np.finfo(np.float32).min)
        if sinks is not None:
            sink = jnp.broadcast_to(sinks.reshape(*scores.shape[1:3], 1, 1), (*scores.shape[:-1], 1))
            scores = jnp.concatenate([scores, sink.astype(jnp.float32)], axis=-1)
        weights = jax.nn.softmax(scores)[..., : k.shape[1]]
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v).reshape(*q.shape[:2], -1)

    def recur(
        self,
        layer: int,
        fn: Recurrence,
        *inputs: jax.Array,
        in_axes: Sequence[Axes] | None = None,
        out_axes: Axes = ("tokens",),
    ) -> jax.Array:
        num_rows, is_live = len(self._mask), self._mask.ravel()
        pools = tuple(
            jnp.zeros((num_rows, *array.shape), self._dtype if array.dtype is None else array.dtype)
            for array in state_of(self._caches, layer).arrays
        )
        batch = RecurrentBatch(
            query_starts=jnp.cumulative_sum(self._mask.sum(axis=1), dtype=jnp.int32, include_initial=True),
            num_seqs=jnp.int32(num_rows),
            read_slots=jnp.full(num_rows, NEW_SEQUENCE, jnp.int32),
            write_slots=jnp.arange(num_rows, dtype=jnp.int32),
        )
        order = jnp.argsort(~is_live, stable=True)  # a ragged batch has its padding at the end
        packed = [
            x[order] if axes[:1] == ("tokens",) else x
            for x, axes in zip(inputs, input_axes(inputs, in_axes), strict=True)
        ]
        out = fn(pools, batch, Site(), *packed)[0][jnp.argsort(order)]
        return jnp.where(jnp.expand_dims(is_live, range(1, out.ndim)), out, 0)
