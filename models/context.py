"""How a layer reaches other tokens: `attend` and `recur`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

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


@dataclasses.dataclass
class Routes:
    """The experts of a flat batch. -1 stands for none."""

    given: jax.Array | None = None  # [tokens, layers, per_token], to take instead of the routers' choice
    taken: dict[int, jax.Array] = dataclasses.field(default_factory=dict)  # [tokens, per_token] by layer

    def stacked(self, num_layers: int) -> jax.Array:
        """What was taken, in the form of `given`."""
        none = jnp.full_like(next(iter(self.taken.values())), -1)
        return jnp.stack([self.taken.get(layer, none) for layer in range(num_layers)], axis=1)


class LastTokens(NamedTuple):
    """Each sequence's last token of a step, as a batch of its own."""

    take: Callable[[jax.Array], jax.Array]  # [tokens, ...] -> [sequences, ...]
    put_back: Callable[[jax.Array], jax.Array]  # the reverse, among zeros
    context: "StepContext"  # in which no layer may write to its cache


@dataclasses.dataclass(frozen=True, eq=False)  # hashable, as the function that it stands for is
class StepContext:
    """The engine's `Attend`, with what else a layer may want to know of the step."""

    attend: Callable[..., jax.Array]
    recur: Callable[..., jax.Array]
    is_live: jax.Array  # bool [tokens]; the rest pads the bucket
    routes: Routes = dataclasses.field(default_factory=Routes)
    last_tokens: LastTokens | None = None  # if the step reads no other token's hidden state

    def __call__(
        self, layer: int, q: jax.Array, k: jax.Array | None, v: jax.Array | None, **options: Any
    ) -> jax.Array:
        return self.attend(layer, q, k, v, **options)


def token_by_token(step: Callable[..., tuple[tuple[jax.Array, ...], jax.Array]]) -> Recurrence:
    """The plainest recurrence, a loop. `step(state, *inputs) -> (state, output)` sees one token."""

    def run(pools: Pools, batch: RecurrentBatch, site: Site, *inputs: jax.Array) -> tuple[jax.Array, Pools]:
        seqs, indices, num_live = expand_counts(batch.query_lens(), len(inputs[0]))
        reads = jnp.where(indices == 0, batch.read_slots[seqs], batch.write_slots[seqs])
        if batch.offsets is not None:
            reads = jnp.where(batch.offsets == 0, NEW_SEQUENCE, reads)
        writes = jnp.where(jnp.arange(len(seqs)) < num_live, batch.write_slots[seqs], len(pools[0]))

        def one_token(pools: Pools, token: tuple[jax.Array, ...]) -> tuple[Pools, jax.Array]:
            read, write, *own = token
            state, out = step(tuple(jnp.where(read == NEW_SEQUENCE, 0, pool[read]) for pool in pools), *own)
            pairs = zip(pools, state, strict=True)
            return tuple(pool.at[write].set(new.astype(pool.dtype), mode="drop") for pool, new in pairs), out

        pools, out = jax.lax.scan(one_token, pools, (reads, writes, *inputs))
        return out, pools

    run.restarts = True  # type: ignore[attr-defined]
    return run


def input_axes(inputs: Sequence[jax.Array], in_axes: Sequence[Axes] | None) -> tuple[Axes, ...]:
    if in_axes is not None and len(in_axes) != len(inputs):
        raise ValueError(f"recur got {len(inputs)} inputs, but in_axes for {len(in_axes)}.")
    return (("tokens",),) * len(inputs) if in_axes is None else tuple(map(tuple, in_axes))
