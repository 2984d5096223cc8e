"""What `paged_attention` and the cache refuse, and that the reference and the self-check can be trusted."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.pallas_kernels import (
    BlockSizes,
    new_kv_cache,
    paged_attention,
    selfcheck,
)
from pagejax.pallas_kernels.attention import reference
from pagejax.pallas_kernels.attention.quantize import FP8, quantize, widen
from pagejax.pallas_kernels.attention.xla import backend as xla_backend
from tests.pallas_kernels.attention.cases import make_problem, needs

PROBLEM = make_problem()
Q, K, V, _, _, BATCH = PROBLEM


def trace(backend="xla", **changes):
    dtype = jnp.float32 if backend == "xla" else jnp.bfloat16
    cache = jax.eval_shape(lambda: new_kv_cache(32, 16, 2, 64, dtype, backend))
    arguments = {"q": Q, "k": K, "v": V, "batch": BATCH} | changes
    return jax.jit(lambda cache: paged_attention(cache=cache, **arguments)).trace(cache)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[0]}, "q must be"),
        ({"q": Q[:, :3]}, "a multiple of 2 heads"),
        ({"q": Q[..., :32]}, "q must be"),
        ({"q": Q[:0], "k": K[:0], "v": V[:0]}, "not empty"),
        ({"k": K[:8]}, "k and v must be"),
        ({"v": V[:, :1]}, "k and v must be"),
        ({"v": None}, "Give both k and v, or None for both"),
        ({"k": None}, "Give both k and v, or None for both"),
        ({"sinks": np.zeros(2, np.float32)}, "sinks must be an array of 4 floats"),
        ({"sinks": np.zeros(4, np.int32)}, "sinks must be an array of 4 floats"),
        ({"sinks": [0.0] * 4}, "sinks must be an array of 4 floats"),
        ({"k": K.astype(np.float16)}, "must all be"),
        (dict(zip("qkv", (np.zeros(x.shape, np.int8) for x in (Q, K, V)), strict=True)), "must all be"),
        ({"batch": BATCH._replace(page_table=BATCH.page_table[0])}, "page_table must be"),
        ({"batch": BATCH._replace(kv_lens=BATCH.kv_lens[1:])}, "kv_lens must be"),
        ({"batch": BATCH._replace(kv_lens=BATCH.kv_lens.astype(np.float32))}, "kv_lens must be int32"),
        ({"batch": BATCH._replace(kv_lens=BATCH.kv_lens.tolist())}, "kv_lens must be int32"),
        ({"batch": BATCH._replace(query_starts=BATCH.query_starts[1:])}, "query_starts must be"),
        ({"batch": BATCH._replace(num_seqs=np.int32([1]))}, "num_seqs must be"),
        ({"scale": float("nan")}, "scale"),
        ({"scale": np.ones(2)}, "scale"),
        ({"soft_cap": 0}, "soft_cap"),
        ({"sliding_window": 0}, "sliding_window"),
        ({"sliding_window": 1.5}, "sliding_window"),
        ({"block_sizes": (16, 16, 16)}, "BlockSizes"),
    ],
)
def test_bad_call(changes, message):
    with pytest.raises(ValueError, match=message):
        trace(**changes)


@pytest.mark.parametrize("size", [0, 48, 16.0])
def test_bad_block_size(size):
    with pytest.raises(ValueError, match="prefill_q must be a power of two"):
        BlockSizes(prefill_q=size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 16, 2, 64, "float32"), "positive sizes"),
        ((4, 12, 2, 64, "float32"), "power of two"),
        ((4, 16, 2, 64, "int32"), "not int32"),
        ((4, 16, 2, 64, "float32", "flash"), "Unknown attention backend"),
        ((2**25, 16, 4, 64, "float32", "xla"), "int32"),
    ],
)
def test_bad_cache(arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: new_kv_cache(*arguments))


def test_bad_pages():
    cache = new_kv_cache(4, 16, 2, 64, "float32")
    with pytest.raises(ValueError, match=r"k and v must be \[2, 16, kv_heads, 64\]"):
        cache.write_pages(jnp.arange(2), PROBLEM.k_pages[:1], PROBLEM.v_pages[:1])
    with pytest.raises(ValueError, match="any other take k and v"):
        cache.write_pages(jnp.arange(2), PROBLEM.k_pages[:2])


@pytest.mark.parametrize(("num_kv_heads", "value_dim"), [(2, 32), (1, 0), (1, 65)])
def test_bad_latent_cache(num_kv_heads, value_dim):
    with pytest.raises(ValueError, match="one head, and a value_dim from 1 to its head_dim"):
        new_kv_cache(4, 16, num_kv_heads, 64, "float32", value_dim=value_dim)


def test_a_latent_cache_takes_no_v():
    cache = new_kv_cache(4, 16, 1, 64, "float32", value_dim=32)
    with pytest.raises(ValueError, match=r"v must be None.*first 32 columns"):
        paged_attention(Q, K[:, :1], V[:, :1], cache, BATCH)
    with pytest.raises(ValueError, match="latent cache take k alone"):
        cache.write_pages(jnp.arange(2), PROBLEM.k_pages[:2, :, :1], PROBLEM.v_pages[:2, :, :1])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs(name)) for name in ("tpu", "mosaic", "triton")]
)
def test_pallas_backend_is_refused_on_a_cpu(name):
    in_bfloat16 = {letter: x.astype(jnp.bfloat16) for letter, x in zip("qkv", (Q, K, V), strict=True)}
    with pytest.raises(
        ValueError, match=f"{name} attention backend cannot be compiled for cpu.*interpret=True"
    ):
        trace(name, **in_bfloat16).lower(lowering_platforms=("cpu",))


@pytest.mark.parametrize("window", [None, 5])
def test_reference_equals_jax_dense_attention(window):
    q, k, v, k_pages, v_pages, batch = make_problem([(1, 1), (40, 40)])
    pages = [reference.write_tokens(*pair, batch) for pair in ((k_pages, k), (v_pages, v))]
    with jax.default_matmul_precision("highest"):
        dense = jax.nn.dot_product_attention(
            q[1:41], k[1:41], v[1:41], is_causal=True, local_window_size=window and (window - 1, 0)
        )
    np.testing.assert_allclose(
        reference.attend(q, *pages, batch, sliding_window=window)[1:41], dense, atol=1e-5
    )


def test_the_reference_gives_a_sink_the_weight_of_a_key():
    """Against a first key whose value is zero, and whose score is each head's sink."""
    q, _, _, k_pages, v_pages, batch = make_problem([(1, 30)], num_heads=2).read_only()
    page = batch.page_table[0, 0]
    v_pages[page, 0] = 0
    sinks = (q[0] * k_pages[page, 0]).sum(-1) / 8
    with_sinks = reference.attend(q, k_pages, v_pages, batch, sliding_window=29, sinks=sinks)
    np.testing.assert_allclose(with_sinks, reference.attend(q, k_pages, v_pages, batch), atol=1e-7)


def test_fp8_is_stored_as_e4m3():
    codes = np.arange(256, dtype=np.uint8).view(FP8)
    normal = codes[np.abs(codes.astype(np.float32)) >= 2**-6]
    assert len(normal) == 256 - 2 - 16
    values, scale = quantize(jnp.append(3 * normal.astype(np.float32), 0.04), FP8)
    assert scale == 3
    np.testing.assert_array_equal(values, np.append(normal.view(np.int8), 0))
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        np.testing.assert_array_equal(widen(values, FP8, dtype), np.append(normal.astype(dtype), dtype(0)))


def self_check(head_dim):
    shape = {"num_heads": 3, "num_kv_heads": 1, "head_dim": head_dim, "page_size": 16}
    return selfcheck.check_backend("xla", **shape, dtype="float32", cache_dtype="float32", interpret=False)


def test_self_check_passes_a_right_backend():
    assert 0 < self_check(head_dim=16) < 1e-5


# Each has a head_dim of its own, so that no other test meets its compiled program.
@pytest.mark.parametrize(
    ("head_dim", "faulty", "message"),
    [
        (5, lambda q, k, v, cache: (q, k, v + 1, cache), "does not hold the V"),
        (7, lambda q, k, v, cache: (q * 1.01, k, v, cache), "off the reference"),
        (9, lambda q, k, v, cache: (q * jnp.nan, k, v, cache), "off the reference by nan"),
    ],
)
def test_self_check_catches_a_wrong_backend(monkeypatch, head_dim, faulty, message):
    attend = xla_backend.attend
    monkeypatch.setattr(xla_backend, "attend", lambda *args, sinks: attend(*faulty(*args[:4]), *args[4:]))
    with pytest.raises(selfcheck.KernelMismatchError, match=message):
        self_check(head_dim)


@pytest.mark.slow
def test_example(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "kernel_alone.py"), run_name="__main__")
    errors = [float(line.split(", ")[-1].split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert len(errors) == 2
    assert max(errors) < 0.03
