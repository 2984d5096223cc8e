"""`paged_attention` without the engine: prefill two sequences, then decode one while the other goes on."""

import functools

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels import KVCache, PagedBatch, new_kv_cache, paged_attention

NUM_HEADS, NUM_KV_HEADS, HEAD_DIM = 8, 2, 64
NUM_TOKENS = 32  # every step is padded to this, so it compiles once
PAGE_TABLE = [[5, 2], [7, 0]]  # the caller owns the pages: two of 16 tokens for each sequence


@functools.partial(jax.jit, donate_argnames="cache")
def step(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: KVCache, batch: PagedBatch
) -> tuple[jax.Array, KVCache]:
    return paged_attention(q, k, v, cache, batch)


def main() -> None:
    shapes = [(2, 32, heads, HEAD_DIM) for heads in (NUM_HEADS, NUM_KV_HEADS, NUM_KV_HEADS)]
    q, k, v = (
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)
    )
    dense = jax.nn.dot_product_attention(*(x.astype(jnp.float32) for x in (q, k, v)), is_causal=True)
    cache = new_kv_cache(8, 16, NUM_KV_HEADS, HEAD_DIM, jnp.bfloat16)

    for spans in ([range(0, 20), range(0, 9)], [range(20, 21), range(9, 30)]):
        seqs = jnp.array([seq for seq, span in enumerate(spans) for _ in span])
        positions = jnp.array([position for span in spans for position in span])
        padding = ((0, NUM_TOKENS - len(seqs)), (0, 0), (0, 0))
        batch = PagedBatch(
            page_table=jnp.array(PAGE_TABLE),
            kv_lens=jnp.array([span.stop for span in spans]),
            query_starts=jnp.array([0, len(spans[0]), len(seqs)]),
            num_seqs=jnp.array(len(spans)),
        )
        out, cache = step(*(jnp.pad(x[seqs, positions], padding) for x in (q, k, v)), cache, batch)
        error = jnp.abs(out[: len(seqs)] - dense[seqs, positions]).max()
        print(
            f"{cache.backend}: {[len(span) for span in spans]} new tokens, {error:.4f} from dense attention"
        )


if __name__ == "__main__":
    main()
