"""The C++ kernels, beyond what test_attention.py asks of every backend, and how they are built."""

import concurrent.futures
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from pagejax.pallas_kernels import BlockSizes, new_kv_cache, paged_attention
from pagejax.pallas_kernels.cpu import build, calls
from tests.pallas_kernels.attention.cases import ON_CPU, check, make_problem, run

COMPILER = os.environ.get("CXX") or "c++"
LONG = {"lengths": [(1, 1100), (40, 700), (1, 3), (18, 18), (1, 513)], "max_pages": 80, "num_pages": 160}


@pytest.fixture(autouse=True)
def _needs_the_kernels():
    if not (ON_CPU and build.is_enabled()):
        pytest.skip("needs a CPU and a C++ compiler")


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(4, 16), (36, 80), (580, 576)])
def test_kernel_products_are_exact_where_float32_can_be(shape, dtype):
    rng = np.random.default_rng(0)
    weight, x = rng.integers(-7, 8, shape), rng.integers(-4095, 4096, (33, shape[1]))  # sums stay below 2**24
    arguments = x.astype(np.float32), weight.astype(jnp.dtype(dtype))
    assert calls.serves_linear(*arguments)
    np.testing.assert_array_equal(calls.linear(*arguments), x @ weight.T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernel_products_are_independent_of_the_batch(dtype):
    weight, x = normal(580, 576, dtype=dtype), normal(33, 576)
    whole = np.asarray(calls.linear(x, weight))
    for num_tokens in range(1, 9):
        np.testing.assert_array_equal(calls.linear(x[-num_tokens:], weight), whole[-num_tokens:])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grouped_products_are_exact_where_float32_can_be(dtype):
    """With a group taller than a task, a short last block of inputs, and a second strip that ends narrow."""
    rng, sizes = np.random.default_rng(0), np.int32([0, 1, 200, 0, 2, 3, 4, 5, 7])
    weights, x = rng.integers(-7, 8, (9, 70, 592)), rng.integers(-4095, 4096, (225, 70))
    arguments = x.astype(np.float32), weights.astype(jnp.dtype(dtype))
    assert calls.serves_grouped(*arguments) and not calls.serves_grouped(arguments[0], arguments[1][..., :-8])
    expected = np.einsum("ri,rio->ro", x[:222], np.repeat(weights, sizes, axis=0))
    np.testing.assert_array_equal(calls.grouped(*arguments, sizes)[:222], expected)


def test_grouped_products_are_independent_of_the_batch():
    weights, x = normal(2, 70, 80), normal(9, 70)
    whole = np.asarray(calls.grouped(x, weights, np.int32([0, 9])))
    for num_rows in range(1, 9):
        own = calls.grouped(x, weights, np.int32([9 - num_rows, num_rows]))
        np.testing.assert_array_equal(np.asarray(own)[-num_rows:], whole[-num_rows:])


@pytest.mark.parametrize(
    ("x", "weight"),
    [
        (normal(2, 24), normal(4, 24)),
        (normal(2, 16), normal(6, 16)),
        (normal(2, 32), normal(4, 16)),
        (normal(2, 16, 16), normal(4, 16)),
        (normal(2, 16), normal(4, 16, dtype="float16")),
        (normal(2, 16, dtype="float64"), normal(4, 16)),
    ],
)
def test_other_products_are_left_to_xla(x, weight):
    assert not calls.serves_linear(x, weight)


def test_a_product_can_be_differentiated_and_mapped():
    def gradients(multiply):
        def loss(xs, weight):
            return jnp.sin(jax.vmap(multiply, (0, None))(xs, weight)).sum()

        return jax.grad(loss, (0, 1))(normal(2, 3, 16), normal(8, 16))

    for own, expected in zip(gradients(calls.linear), gradients(lambda x, w: x @ w.T), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)


@pytest.mark.slow
def test_attention_has_the_forward_derivative_of_the_loops():
    problem, cache = make_problem([(1, 1), (9, 9)], num_tokens=10), new_kv_cache(32, 16, 2, 64, "float32")

    def derivative(block_sizes):
        def attend(q, k, v):
            return paged_attention(q, k, v, cache, problem.batch, block_sizes=block_sizes)[0]

        return jax.jvp(attend, problem[:3], tuple(normal(*x.shape) for x in problem[:3]))[1]

    own = derivative(None)
    assert np.abs(own).max() > 1
    np.testing.assert_allclose(own, derivative(BlockSizes(decode_kv=64)), atol=1e-5, equal_nan=False)


@pytest.mark.slow
def test_both_kernels_run_inside_shard_map():
    mesh, problem = jax.make_mesh((1,), ("x",), (AxisType.Auto,)), make_problem()
    cache, heads = new_kv_cache(32, 16, 2, 64, "float32"), P(None, "x")

    def attend(q, k, v, cache):
        return paged_attention(q, k, v, cache, problem.batch)[0]

    mapped = jax.shard_map(attend, mesh=mesh, in_specs=heads, out_specs=heads)
    np.testing.assert_array_equal(jax.jit(mapped)(*problem[:3], cache), attend(*problem[:3], cache))

    x, weight = normal(3, 16), normal(8, 16)
    for specs in [(P("x"), P(), P("x")), (P(), P("x"), P(None, "x"))]:
        multiply = jax.shard_map(calls.linear, mesh=mesh, in_specs=specs[:2], out_specs=specs[2])
        gradient = jax.grad(lambda x, multiply=multiply: multiply(x, weight).sum())(x)
        np.testing.assert_allclose(gradient, np.ones((3, 8)) @ weight, atol=1e-5)


def test_threads_share_the_pool():
    weight, inputs = jnp.asarray(normal(512, 256)), normal(8, 7, 256)
    multiply = jax.jit(calls.linear)
    expected = [np.asarray(multiply(x, weight)) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: np.asarray(multiply(inputs[i % 8], weight)), range(2000)))
    np.testing.assert_array_equal(results, expected * 250)


@pytest.mark.parametrize("cache_dtype", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize(
    "options",
    [pytest.param({}, marks=pytest.mark.slow), {"sliding_window": 300, "soft_cap": 3.0}],
    ids=["plain", "window"],
)
def test_kernel_attends_long_contexts(cache_dtype, options):
    check("xla", make_problem(**LONG, head_dim=80), cache_dtype, **options)


def test_kernel_reads_every_float16():
    """With one key, the output is its value."""
    problem = make_problem([(1, 1)], num_heads=256, num_kv_heads=256, head_dim=256, num_tokens=1, num_pages=1)
    problem.v[0] = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    np.testing.assert_array_equal(run("xla", problem, np.float16).out, problem.v)


def test_kernel_attention_is_independent_of_the_chunk():
    chunk = make_problem([(40, 150)], max_pages=10)
    result = check("xla", chunk, sliding_window=100)
    last = chunk._replace(
        **{name: np.roll(getattr(chunk, name), -39, axis=0) for name in "qkv"},
        k_pages=result.k_pages,
        v_pages=result.v_pages,
        batch=chunk.batch._replace(query_starts=np.minimum(chunk.batch.query_starts, 1)),
    )
    np.testing.assert_array_equal(run("xla", last, sliding_window=100).out[0], result.out[39])


def test_kernel_survives_a_batch_of_junk():
    """Every value in the cache is 1, so whatever lies outside it would show."""
    problem, rng = make_problem(), np.random.default_rng(0)
    for array in problem[:5]:
        array[:] = 1
    junk = np.array([-(2**31), -1, 0, 1, 7, 50, 129, 10**6, 2**31 - 1], np.int32)
    outputs = [
        run(
            "xla", problem._replace(batch=jax.tree.map(lambda x: rng.choice(junk, x.shape), problem.batch))
        ).out
        for _ in range(200)
    ]
    assert set(np.unique(outputs)) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head_dim", "block_sizes", "is_called"),
    [(64, None, True), (24, None, False), (64, BlockSizes(decode_kv=64), False)],
)
def test_which_attention_calls_the_kernel(head_dim, block_sizes, is_called):
    problem, cache = make_problem(head_dim=head_dim), new_kv_cache(32, 16, 2, head_dim, "float32")
    attend = jax.jit(paged_attention, static_argnames="block_sizes")
    text = attend.lower(*problem[:3], cache, problem.batch, block_sizes=block_sizes).as_text()
    assert ("pagejax_attention" in text) == is_called
    check("xla", problem, block_sizes=block_sizes)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors_with_no_folder_to_cache_in(flag, tmp_path):
    (tmp_path / "a file").touch()
    variables = {"CXX": f"{COMPILER} {flag}", "XDG_CACHE_HOME": str(tmp_path / "a file")}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_kernel_"]
    environment = os.environ | variables | {"PAGEJAX_CPU_KERNELS": "on"}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_library_is_built_once_for_each_compiler_and_a_failure_leaves_nothing(tmp_path):
    compiler = shlex.split(COMPILER)
    library = build.build(compiler, tmp_path)
    built_at = library.stat().st_mtime_ns
    assert build.build(compiler, tmp_path) == library and library.stat().st_mtime_ns == built_at
    with pytest.raises(build.BuildError, match=r"(?s)exited with 1.*error"):
        build.build([*compiler, "-DkLanes=", "-Wfatal-errors"], tmp_path)
    assert list(tmp_path.iterdir()) == [library]


@pytest.mark.slow
def test_a_damaged_library_is_built_anew_by_a_wrapped_compiler(tmp_path):
    compiler = ["nice", *shlex.split(COMPILER)]
    library = build.build(compiler, tmp_path)
    size = library.stat().st_size
    os.truncate(library, size // 2)
    assert build.build(compiler, tmp_path).stat().st_size == size
