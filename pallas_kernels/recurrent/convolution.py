"""A short causal convolution of each channel. Its state is the last inputs of each sequence."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pagejax.pallas_kernels.cpu.xla_ops import take
from pagejax.pallas_kernels.ragged import expand_counts
from pagejax.pallas_kernels.recurrent import cpu, plans
from pagejax.pallas_kernels.recurrent.backends import pallas_backends
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Part


def causal_convolution(
    x: jax.Array,  # [tokens, channels]; further heads may follow, which spares a copy and which it ignores
    weight: jax.Array,  # [taps, channels]; the last tap multiplies the token itself
    pool: jax.Array,  # float32 [slots, taps - 1, the channels in any shape], the oldest input first
    batch: RecurrentBatch,
    parts: Sequence[Part],
    platform: str | None,
    *,
    decode_only: bool = False,
    interpret: object = False,
) -> tuple[list[jax.Array], jax.Array]:
    """Each part, finished, in the dtype of `x` and with junk for padding, and the updated pool.

    With no platform it is differentiable. `decode_only` promises that no sequence has more than one token.
    """
    widths = [part.heads * part.dim for part in parts]
    channels, kept = sum(widths), (pool.shape[1] + 1, math.prod(pool.shape[2:]))
    if (
        x.shape[1] < channels
        or not weight.shape == kept == (len(weight), channels)
        or pool.dtype != "float32"
    ):
        raise ValueError(
            f"This convolution takes x [tokens, {channels}], weight [taps, {channels}] and a float32 pool "
            f"[slots, taps - 1, {channels}], not {x.shape}, {weight.shape} and {jax.typeof(pool)}."
        )
    weight = weight.astype(jnp.float32)
    for backend in pallas_backends(platform, interpret):
        convolve = getattr(backend, "convolve", None)  # a TPU has XLA's
        if convolve and (found := convolve(x, weight, pool, batch, parts, decode_only, interpret)):
            return found  # type: ignore[no-any-return]
    if platform == "cpu" and cpu.serves(channels):
        out, pool = cpu.convolve(x[:, :channels], weight, pool, batch)
    else:
        out, pool = _in_xla(x[:, :channels], weight, pool, batch, decode_only)
    return [
        part.finish(own.reshape(-1, part.dim)).reshape(len(x), -1, part.dim).astype(x.dtype)
        for part, own in zip(parts, lax.split(out, widths, axis=1), strict=True)
    ], pool


def _in_xla(
    x: jax.Array, weight: jax.Array, pool: jax.Array, batch: RecurrentBatch, decode_only: bool
) -> tuple[jax.Array, jax.Array]:
    runs, _ = plans.sequences(batch, len(x))
    lens, tokens, num_kept = runs.end - runs.start, jnp.arange(len(x)), len(weight) - 1
    kept = plans.read_states(pool, runs.read_slot).reshape(len(lens), num_kept, -1)
    owners, indices, num_live = expand_counts(lens, len(x))
    indices = indices if batch.offsets is None else batch.offsets

    def before(tokens: jax.Array, owners: jax.Array, indices: jax.Array) -> list[jax.Array]:
        """The inputs that precede these tokens, which have `indices` in the runs `owners`."""
        rows = kept.reshape(-1, x.shape[1])
        return [
            jnp.where(
                (indices >= distance)[:, None],
                take(x, tokens - distance),
                take(rows, (owners + 1) * num_kept + indices - distance),
            )
            for distance in range(num_kept, 0, -1)
        ]

    if decode_only and len(kept) == len(x):  # so run i is token i
        window = [*jnp.unstack(kept, axis=1), x]
        last = window[1:]
    else:
        window, last = [*before(tokens, owners, indices), x], before(runs.end, jnp.arange(len(lens)), lens)
    out = sum(tap * inputs for tap, inputs in zip(weight, window, strict=True))
    out = jnp.where((tokens < num_live)[:, None], out, 0)
    rows = jnp.stack(last, axis=1).reshape(-1, *pool.shape[1:])
    return out, plans.set_rows(pool, runs.write_slot, rows, runs.is_live)
