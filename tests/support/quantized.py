"""Params trees that hold quantised weights."""

import jax
import numpy as np

from pagejax.models.causal_lm import flatten, unflatten
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

_dequantize = jax.jit(lambda weight: weight.dequantize())


def dequantized(params):
    """On the host."""
    weights = flatten(jax.device_get(params))
    return unflatten(
        {
            name: np.asarray(_dequantize(w)) if isinstance(w, QuantizedWeight) else w
            for name, w in weights.items()
        }
    )


def assert_same(found, expected):
    def same(mine, theirs):
        assert (mine.shape, mine.dtype, mine.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())

    jax.tree.map(same, jax.device_get(found), jax.device_get(expected))
