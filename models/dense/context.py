"""`attend` and `recur` in their dense forms, and the rematerialised layer."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pagejax.models.context import Attend, Recurrence, Routes, Site, input_axes
from pagejax.models.dense.lifting import run_split
from pagejax.models.dense.rows import Rows
from pagejax.models.layer_cache import LayerCache, PagedLatent, SharedKV, pages_read_by, state_of
from pagejax.models.sharding import Axes
from pagejax.pallas_kernels.attention.training.api import causal_attention
from pagejax.pallas_kernels.attention.training.blockwise import Places, Scoring
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch

_FEW_TOKENS = 256  # whose activations are smaller than the weights


def run_layer(layer: Any, attend: Attend, index: int, x: jax.Array, *more: Any) -> jax.Array:
    """`layer(attend, index, x, *more)`, for a module that maps the residual stream to itself.

    The dense forward then notes `x` as a hidden state, and a gradient keeps nothing else of the layer.
    """
    if isinstance(attend, DenseContext):
        return attend.run_layer(layer, index, x, more)
    return layer(attend, index, x, *more)  # type: ignore[no-any-return]


class DenseContext:
    """The `Attend` of a [batch, length] rectangle of tokens, whose rows hold whole sequences."""

    def __init__(self, caches: Sequence[LayerCache], rows: Rows, dtype: DTypeLike, remat: bool) -> None:
        self.places = rows.places()
        self.layer_inputs: list[jax.Array] = []
        given = rows.routed_experts
        self.routes = Routes(None if given is None else given.reshape(-1, *given.shape[2:]))
        self._caches, self._is_packed, self._dtype, self._remat = caches, rows.is_packed, dtype, remat
        self._shared: dict[int, tuple[jax.Array, jax.Array]] = {}

    def run_layer(self, layer: Any, index: int, x: jax.Array, more: tuple[Any, ...]) -> jax.Array:
        self.layer_inputs.append(x)
        if not self._remat:
            return layer(self, index, x, *more)  # type: ignore[no-any-return]
        graph, state = nnx.split(layer)

        def run(state: Any, x: jax.Array) -> Any:
            inner = copy.copy(self)  # what the layer leaves in it must come out as a result
            inner._shared, inner.routes = dict(self._shared), Routes(self.routes.given)
            y, changed = run_split(graph, state, lambda layer: layer(inner, index, x, *more))
            shared = {owner: kv for owner, kv in inner._shared.items() if owner not in self._shared}
            return y, changed, shared, inner.routes.taken

        y, changed, shared, taken = _rematerialized(run, state, x)
        nnx.update(layer, changed)
        self._shared |= shared
        self.routes.taken |= taken
        return jnp.asarray(y)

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
        if k is None:
            k, v = self._shared[owner]
        elif (v is None) != isinstance(cache, PagedLatent):
            raise ValueError(f"Layer {layer} must give None for v if and only if it keeps a PagedLatent.")
        v = k[..., : cache.value_dim] if isinstance(cache, PagedLatent) else v
        assert v is not None
        if SharedKV(layer=layer) in self._caches:
            self._shared[layer] = k, v
        scoring = Scoring(q.shape[-1] ** -0.5 if scale is None else float(scale), sliding_window, soft_cap)
        out = causal_attention(
            *map(self._by_row, (q, k, v)), self.places, sinks, scoring, self._is_packed, jax.default_backend()
        )
        return jnp.reshape(out, (len(q), *out.shape[2:]))

    def recur(
        self,
        layer: int,
        fn: Recurrence,
        *inputs: jax.Array,
        in_axes: Sequence[Axes] | None = None,
        out_axes: Axes = ("tokens",),
    ) -> jax.Array:
        if self._is_packed and not getattr(fn, "restarts", False):
            raise ValueError(
                f"The recurrence of layer {layer} cannot take segment_ids or positions. It must start anew "
                "where batch.offsets is 0, and say so with the attribute restarts = True."
            )
        pools = tuple(
            jnp.zeros((1, *array.shape), self._dtype if array.dtype is None else array.dtype)
            for array in state_of(self._caches, layer).arrays
        )
        axes = tuple(0 if own[:1] == ("tokens",) else None for own in input_axes(inputs, in_axes))
        by_row = tuple(x if axis is None else self._by_row(x) for x, axis in zip(inputs, axes, strict=True))
        out = _recur_in_rows(pools, self.places, by_row, fn, axes, self._is_packed)
        return jnp.reshape(out, (-1, *out.shape[2:]))

    def _by_row(self, x: jax.Array) -> jax.Array:
        return x.reshape(*self.places.offsets.shape, *x.shape[1:])


def _rematerialized(run: Callable[[Any, jax.Array], Any], state: Any, x: jax.Array) -> Any:
    run = jax.checkpoint(run)
    if jax.default_backend() != "cpu" or len(x) <= _FEW_TOKENS:
        return run(state, x)
    # A CPU's compiler drops the barrier of a checkpoint, and then keeps the activations after all. It moves
    # nothing across a branch, and cannot know that this one is always taken.
    shapes, first = jax.eval_shape(run, state, x), x.ravel()[0]
    is_taken = (first == first) | jnp.isnan(jnp.abs(first))
    return jax.lax.cond(is_taken, run, lambda *_: jax.tree.map(jnp.zeros_like, shapes), state, x)


@functools.partial(jax.jit, static_argnames=("fn", "axes", "is_packed"))
def _recur_in_rows(
    pools: Any, places: Places, inputs: Any, fn: Recurrence, axes: tuple[int | None, ...], is_packed: bool
) -> jax.Array:
    """Each row is a ragged batch of its own, so a gradient keeps no other row's state beside a chunk."""

    def of_row(places: Places, inputs: Any) -> jax.Array:
        is_live = places.sequences >= 0
        order = jnp.argsort(~is_live, stable=True)  # a ragged batch has its padding at the end
        batch = RecurrentBatch(
            query_starts=jnp.array([0, is_live.sum()], jnp.int32),
            num_seqs=jnp.int32(1),
            read_slots=jnp.full(1, NEW_SEQUENCE, jnp.int32),
            write_slots=jnp.zeros(1, jnp.int32),
            offsets=places.offsets[order] if is_packed else None,
        )
        ordered = [x if axis is None else x[order] for x, axis in zip(inputs, axes, strict=True)]
        out = fn(pools, batch, Site(), *ordered)[0][jnp.argsort(order)]
        return jnp.where(jnp.expand_dims(is_live, range(1, out.ndim)), out, 0)

    return jax.vmap(of_row, (0, axes))(places, inputs)
