import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels.matmul.low_rank import LowRankSlots, add_low_rank

WIDTHS, RANKS = (80, 16, 112), np.int32([[8, 8, 8], [1, 0, 5], [0, 0, 0], [3, 4, 7]])


@pytest.mark.parametrize(("dtype", "error"), [(jnp.float32, 1e-4), (jnp.bfloat16, 0.3)])
@pytest.mark.parametrize("platform", ["cpu", None])
def test_each_token_gets_its_own_adapter(platform, dtype, error):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape).astype(dtype)

    is_used = np.arange(8) < RANKS[..., None]
    a = normal(4, 3, 8, 48) * is_used[..., None] / 4
    bs = [normal(4, 8, width) * is_used[:, part, :, None] for part, width in enumerate(WIDTHS)]
    slots = random.permutation(np.repeat(np.arange(-1, 4, dtype=np.int32), [5, 19, 6, 2, 1]))
    x, y = normal(len(slots), 48), normal(len(slots), sum(WIDTHS))
    adapters = LowRankSlots(a.astype(dtype), tuple(b.astype(dtype) for b in bs), RANKS)

    call = jax.jit(functools.partial(add_low_rank, platform=platform))
    found = np.asarray(call(x, y, adapters, slots), np.float64)
    x, y, a, *bs = (np.asarray(array, np.float64) for array in (x, y, a, *bs))
    for token, slot in enumerate(slots):
        change = np.concatenate([a[slot, part] @ x[token] @ b[slot] for part, b in enumerate(bs)])
        np.testing.assert_allclose(found[token], y[token] + change * (slot >= 0), atol=error * (slot >= 0))
