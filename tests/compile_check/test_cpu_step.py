"""The CPU's step never copies the cache, and the check that says so can fail."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pagejax.pallas_kernels.cpu import build
from pagejax.runtime.device.setup.blueprint import draw_up
from pagejax.runtime.values.options import EngineOptions
from tests.compile_check import hlo
from tests.compile_check.shapes import TINY, blueprint, lower_step
from tests.support.mixed_model import mixed_model

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="checks the CPU's compiler")

NUM_PAGES = 8191  # a prime, so that no other array has the cache's size
CACHE = jax.ShapeDtypeStruct((NUM_PAGES, 16, 3, 64), "float32")


def assert_step_is_in_place(engine, bucket):
    compiled, caches = lower_step(engine, bucket).compile(), engine.abstract_state.caches
    hlo.assert_updated_in_place(compiled, caches)
    assert compiled.memory_analysis().temp_size_in_bytes < hlo.bytes_per_device(caches[0]) / 4, bucket


@pytest.mark.parametrize("stride", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_every_bucket(tmp_path, stride):
    engine = blueprint(tmp_path, TINY, num_pages=NUM_PAGES)
    for bucket in engine.batch.buckets[::stride]:
        assert_step_is_in_place(engine, bucket)


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "int8"}, {"data_parallel_size": 2, "tensor_parallel_size": 3}]
)
@pytest.mark.slow
def test_one_token_in_other_layouts(tmp_path, options):
    """A scatter of one row is the likeliest to become a copy."""
    engine = blueprint(tmp_path, TINY, num_pages=NUM_PAGES, **options)
    assert_step_is_in_place(engine, engine.batch.buckets[0])


@pytest.mark.slow
def test_a_sharded_step_gathers_neither_weights_nor_cache(tmp_path):
    engine = blueprint(tmp_path, TINY, num_pages=NUM_PAGES, data_parallel_size=2, tensor_parallel_size=3)
    compiled = lower_step(engine, engine.batch.buckets[-1]).compile()
    assert hlo.collectives(compiled)
    assert not hlo.gathered_weights(compiled)
    assert not hlo.gathered_caches(compiled, engine.abstract_state.caches)


@pytest.mark.parametrize("bucket", [0, pytest.param(-1, marks=pytest.mark.slow)])
def test_layers_that_share_buffers_in_other_shapes(tmp_path, bucket):
    mixed_model(tmp_path, ("narrow", "window", "shared", "narrow", "window"))
    engine = draw_up(EngineOptions(model=tmp_path, load_format="dummy", num_pages=NUM_PAGES))
    assert len(engine.abstract_state.caches) == 2
    assert_step_is_in_place(engine, engine.batch.buckets[bucket])


def write(cache):
    return cache.at[np.array([3, 9]), 5].set(1)


def test_the_check_sees_a_cache_that_is_not_donated():
    hlo.assert_updated_in_place(jax.jit(write, donate_argnums=0).lower(CACHE).compile(), CACHE)
    with pytest.raises(AssertionError, match=r"only 0 of .* are aliased"):
        hlo.assert_updated_in_place(jax.jit(write).lower(CACHE).compile(), CACHE)


@pytest.mark.parametrize(
    "step",
    [
        lambda cache: write(jax.lax.optimization_barrier(cache.swapaxes(0, 2)).swapaxes(0, 2)),
        lambda cache: write(cache.astype("bfloat16")).astype("float32"),
    ],
    ids=["relayout", "conversion"],
)
def test_the_check_sees_a_copy_of_an_aliased_cache(step):
    with pytest.raises(AssertionError, match="the cache is copied"):
        hlo.assert_updated_in_place(jax.jit(step, donate_argnums=0).lower(CACHE).compile(), CACHE)


@pytest.mark.parametrize("axis", ["data", "tensor"])
def test_the_check_tells_the_axis_of_a_collective(axis):
    mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("data", "tensor"))
    x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=NamedSharding(mesh, P(axis)))
    by_xla = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
    by_hand = jax.jit(
        jax.shard_map(lambda x: jax.lax.psum(x, axis), mesh=mesh, in_specs=P(axis), out_specs=P())
    )
    for program in (by_xla, by_hand):
        (collective,) = hlo.collectives(program.lower(x).compile())
        assert hlo.crosses_ranks(collective, mesh) == (axis == "data")


@pytest.mark.parametrize("gathered", ["params", "cache"])
def test_the_check_sees_what_is_gathered(gathered):
    mesh = Mesh(jax.devices()[:4], "tensor")
    arrays = {
        name: jax.ShapeDtypeStruct((8, size), "float32", sharding=NamedSharding(mesh, P("tensor")))
        for name, size in (("params", 5), ("cache", 7))
    }

    def step(params, cache):
        return {"params": 2 * params, "cache": 2 * cache}

    outputs = {name: NamedSharding(mesh, P() if name == gathered else P("tensor")) for name in arrays}
    compiled = jax.jit(step, out_shardings=outputs).lower(*arrays.values()).compile()
    assert bool(hlo.gathered_weights(compiled)) == (gathered == "params")
    assert bool(hlo.gathered_caches(compiled, arrays["cache"])) == (gathered == "cache")


@pytest.mark.slow
def test_the_engine_s_decode_step_calls_both_kernels(tmp_path):
    if not build.is_enabled():
        pytest.skip("needs a C++ compiler")
    engine = blueprint(tmp_path, TINY | {"intermediate_size": 128}, num_pages=128)
    text = lower_step(engine, engine.batch.buckets[0]).compile().as_text()
    num_layers = TINY["num_hidden_layers"]
    assert text.count('custom_call_target="pagejax_attention"') == num_layers
    assert text.count('custom_call_target="pagejax_linear"') == 7 * num_layers + 1
