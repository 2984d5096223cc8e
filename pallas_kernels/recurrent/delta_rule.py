"""The one entry point of the gated delta rule, which picks a kernel for each kind of sequence."""

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.recurrent import cpu, xla
from pagejax.pallas_kernels.recurrent.backends import pallas_backends
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Tokens


def gated_delta_rule(
    q: jax.Array,  # [tokens, key_heads, key_dim], already scaled
    k: jax.Array,  # likewise, of length 1 at most
    v: jax.Array,  # [tokens, value_heads, value_dim]; neighbouring heads share a key head
    log_decay: jax.Array,  # [tokens, value_heads], 0 or less
    beta: jax.Array,  # [tokens, value_heads], from 0 to 1
    pool: jax.Array,  # float32 [slots, value_heads, value_dim, key_dim]
    batch: RecurrentBatch,
    platform: str | None,
    *,
    decode_only: bool = False,
    interpret: object = False,
) -> tuple[jax.Array, jax.Array]:
    """The outputs, like `v` with junk for padding, and the updated pool. `formulas.py` states the rule.

    With no platform it is differentiable. `decode_only` promises that no sequence has more than one token.
    """
    tokens = Tokens(q, k, v, log_decay.astype(jnp.float32), beta.astype(jnp.float32))
    _check(tokens, pool)
    kernels = next((each for each in pallas_backends(platform, interpret) if each.serves(tokens)), None)
    if platform is None:
        out, pool = xla.differentiable(tokens, pool, batch, size=64)
    elif kernels:
        out, pool = kernels.decode(tokens, pool, batch, interpret)
        if not decode_only:
            out, pool = kernels.prefill(tokens, out, pool, batch, interpret)
    elif platform == "cpu" and cpu.serves(*pool.shape[2:]):
        out, pool = cpu.delta_rule(tokens, pool, batch)
    else:
        # A CPU keeps one state in its cache between the passes, and a GPU pays for each turn of a loop.
        out, pool = xla.decode(tokens, pool, batch, at_once=1 if platform == "cpu" else 64)
        if not decode_only:
            out, pool = xla.prefill(tokens, out, pool, batch, size=32 if platform == "cpu" else 128)
    return out, pool


def _check(tokens: Tokens, pool: jax.Array) -> None:
    q, k, v, log_decay, beta = tokens
    if not (
        q.ndim == v.ndim == 3
        and q.shape == k.shape
        and len(q) == len(v)
        and v.shape[1] % k.shape[1] == 0
        and log_decay.shape == beta.shape == v.shape[:2]
    ):
        raise ValueError(
            "The delta rule takes q and k [tokens, key_heads, key_dim], v [tokens, a multiple of key_heads, "
            f"value_dim] and two gates [tokens, value_heads], not {', '.join(str(x.shape) for x in tokens)}."
        )
    if pool.shape[1:] != (wanted := (*v.shape[1:], k.shape[2])) or pool.dtype != jnp.float32:
        raise ValueError(f"The pool must hold float32 states of shape {wanted}, not {jax.typeof(pool)}.")
