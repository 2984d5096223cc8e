"""What each token's own adapter adds to a dense product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.cpu import calls as cpu

RANK_MULTIPLE = 4


class LowRankSlots(NamedTuple):
    """One product's adapters. A product may join several parts, each with factors of its own.

    The rank is a multiple of `RANK_MULTIPLE`, and a lesser adapter is padded with zeros. Every value must be
    finite, even in a slot that no token uses.
    """

    a: Any  # [slots, parts, rank, in]
    bs: tuple[Any, ...]  # [slots, rank, out] for each part, already scaled
    ranks: Any  # int32 [slots, parts], without the padding


def add_low_rank(
    x: jax.Array,  # [tokens, in]
    y: jax.Array,  # [tokens, out]: for each weight shard, its share of each part, end to end
    adapters: LowRankSlots,
    slots: jax.Array,  # int32 [tokens], negative for no adapter
    platform: str | None,
    *,
    token_shards: int = 1,
    weight_shards: int = 1,
) -> jax.Array:
    """`y + x @ a.T @ b`. Each token shard has an equal share of the slots, which it counts from 0."""
    a, bs, ranks = adapters
    if platform == "cpu" and token_shards == weight_shards == 1 and cpu.serves_low_rank(a, bs):
        return cpu.add_low_rank(x, y, slots, ranks, a, bs).astype(y.dtype)

    # Every token meets every slot, as two plain products: no gather, no sort, and each factor is read once.
    def by_shard(array: jax.Array) -> jax.Array:
        return array.reshape(token_shards, -1, *array.shape[1:])

    hidden = jnp.einsum("dti,dspri->dtspr", by_shard(x), by_shard(a))
    is_own = by_shard(slots)[..., None] == jnp.arange(len(a) // token_shards)[None, None]
    changes = [
        jnp.einsum("dtsr,dsro->dto", jnp.where(is_own[..., None], hidden[:, :, :, part], 0), by_shard(b))
        for part, b in enumerate(bs)
    ]
    pieces = [change.reshape(len(x), weight_shards if len(bs) > 1 else 1, -1) for change in changes]
    return y + jnp.concatenate(pieces, axis=2).reshape(y.shape).astype(y.dtype)
