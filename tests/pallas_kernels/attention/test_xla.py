"""What makes the XLA backend's loops fast on a CPU, read from its compiled programs."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

from pagejax.pallas_kernels import PagedBatch, new_kv_cache, paged_attention, selfcheck
from pagejax.pallas_kernels.attention.xla.backend import CPU_COMPILER_OPTIONS
from tests.pallas_kernels.attention.cases import ON_CPU, SCENARIOS, make_problem, xla_alone

pytestmark = pytest.mark.skipif(not ON_CPU, reason="reads the CPU compiler's output")


@pytest.fixture(scope="module", autouse=True)
def _loops():
    with xla_alone():
        yield


def compile_layers(tokens=32, kv_heads=3, dtype="float32", max_pages=8, decode_only=False, options=None):
    def layers(q, caches, batch):
        for layer, cache in enumerate(caches):
            kv = q[:, :kv_heads]
            q, caches[layer] = paged_attention(q, kv, -kv, cache, batch, decode_only=decode_only)
        return q, caches

    seqs = min(tokens, 32)
    cache = jax.eval_shape(lambda: new_kv_cache(20011, 16, kv_heads, 64, dtype, "xla"))
    q = jax.ShapeDtypeStruct((tokens, 3 * kv_heads, 64), "float32" if dtype == "int8" else dtype)
    shapes = [(seqs, max_pages), (seqs,), (seqs + 1,), ()]
    batch = PagedBatch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes))
    step = jax.jit(layers, donate_argnums=1, compiler_options=options)
    return step.lower(q, [cache, cache], batch).compile(), cache


@pytest.mark.parametrize(
    ("tokens", "kv_heads", "dtype", "options"),
    [
        (1, 3, "float32", CPU_COMPILER_OPTIONS),
        pytest.param(1, 1, "float32", CPU_COMPILER_OPTIONS, marks=pytest.mark.slow),
        pytest.param(1, 1, "int8", None, marks=pytest.mark.slow),
        pytest.param(1, 3, "float16", None, marks=pytest.mark.slow),
        pytest.param(2, 1, "bfloat16", CPU_COMPILER_OPTIONS, marks=pytest.mark.slow),
        pytest.param(256, 3, "float32", None, marks=pytest.mark.slow),
        pytest.param(256, 3, "int8", CPU_COMPILER_OPTIONS, marks=pytest.mark.slow),
    ],
)
def test_donated_cache_is_never_copied(tokens, kv_heads, dtype, options):
    compiled, cache = compile_layers(tokens, kv_heads, dtype, options=options)
    sizes = [buffer.size * buffer.dtype.itemsize for buffer in cache.buffers]
    assert compiled.memory_analysis().alias_size_in_bytes == 2 * sum(sizes)
    assert compiled.memory_analysis().temp_size_in_bytes < max(sizes) / 4
    for shape in re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|convert)\(", compiled.as_text()):
        assert math.prod(map(int, shape.split(","))) % cache.num_pages


@pytest.mark.slow
def test_memory_does_not_follow_the_width_of_the_page_table():
    narrow, wide = (compile_layers(max_pages=width)[0].memory_analysis() for width in (8, 8192))
    assert wide.temp_size_in_bytes <= 1.05 * narrow.temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("options", [CPU_COMPILER_OPTIONS, None])
def test_decodes_read_pages_in_place(options):
    compiled, _ = compile_layers(decode_only=True, options=options)
    one_pass_of_keys = 1024 * 3 * 64 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < one_pass_of_keys


@pytest.mark.slow
def test_compiler_options_take_effect():
    """They are experimental, and XLA ignores the name of a pass that it no longer has."""
    text = compile_layers(tokens=2, options=CPU_COMPILER_OPTIONS)[0].as_text()
    assert " opt-barrier(" in text
    assert "xla_cpu_small_call" not in text

    row_sums = jax.jit(lambda x: (x * x).sum(-1), compiler_options=CPU_COMPILER_OPTIONS)
    assert "ynn" not in row_sums.lower(jnp.ones((256, 256))).compile().as_text()


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["mixed", "full"])
def test_compiler_options_leave_the_answer_right(scenario):
    problem = make_problem(SCENARIOS[scenario], num_heads=9, num_kv_heads=3)
    selfcheck.verify(problem, selfcheck.Result(*jax.device_get(attend_with_options(problem))), "float32")


@functools.partial(jax.jit, compiler_options=CPU_COMPILER_OPTIONS if ON_CPU else None)
def attend_with_options(problem):
    pages = jnp.arange(len(problem.k_pages))
    cache = new_kv_cache(*problem.k_pages.shape, "float32").write_pages(
        pages, problem.k_pages, problem.v_pages
    )
    out, cache = paged_attention(problem.q, problem.k, problem.v, cache, problem.batch)
    return out, *cache.read_pages(pages)
