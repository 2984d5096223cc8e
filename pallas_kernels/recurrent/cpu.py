"""The C++ kernels of `cpu/recurrent.h` as JAX functions on one device."""

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.cpu.build import is_enabled
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Tokens

_LANES = 16  # the widest vector: the kernels have no loop for a remainder


def serves(*widths: int) -> bool:
    return all(width % _LANES == 0 for width in widths) and is_enabled()


def convolve(
    x: jax.Array, weight: jax.Array, pool: jax.Array, batch: RecurrentBatch
) -> tuple[jax.Array, jax.Array]:
    return _call("pagejax_convolution", x.shape, pool, batch, x, weight)


def delta_rule(tokens: Tokens, pool: jax.Array, batch: RecurrentBatch) -> tuple[jax.Array, jax.Array]:
    out, pool = _call("pagejax_delta_rule", tokens.v.shape, pool, batch, *tokens)
    return out.astype(tokens.v.dtype), pool


def _call(
    name: str, shape: tuple[int, ...], pool: jax.Array, batch: RecurrentBatch, *inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    starts = batch.query_starts[:-1]
    plan = jnp.stack([starts, starts + batch.query_lens(), batch.read_slots, batch.write_slots], axis=1)
    types = [jax.typeof(pool).update(shape=shape), jax.typeof(pool)]
    call = jax.ffi.ffi_call(name, types, input_output_aliases={0: 1})
    out, pool = call(pool, plan.astype(jnp.int32), *(x.astype(jnp.float32) for x in inputs))
    return out, pool
