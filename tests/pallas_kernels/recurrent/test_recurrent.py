"""The convolution, and the delta rule in XLA and for TPUs, against the token-by-token reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.gpu import attention_backend
from pagejax.pallas_kernels.recurrent import reference
from pagejax.pallas_kernels.recurrent.convolution import causal_convolution
from pagejax.pallas_kernels.recurrent.delta_rule import gated_delta_rule
from tests.compile_check import hlo
from tests.pallas_kernels.attention.cases import ON_CPU, needs
from tests.pallas_kernels.recurrent import cases
from tests.pallas_kernels.recurrent.cases import SCENARIOS, check, make_problem

convolve = jax.jit(causal_convolution, static_argnames=("platform", "decode_only", "interpret"))
FOR_TPU = {"heads": (2, 4), "dims": (128, 128)}


@pytest.mark.parametrize(
    ("scenario", "decode_only"), [*((name, False) for name in SCENARIOS), ("decodes", True)]
)
@pytest.mark.parametrize("platform", ["cpu", None])
def test_convolution(scenario, decode_only, platform):
    rng, batch = np.random.default_rng(0), cases.make_batch(SCENARIOS[scenario])
    x = cases.with_padding(rng.standard_normal((8 if decode_only else 152, 1056)), batch, "bfloat16")
    problem = (
        x,
        rng.standard_normal((4, 1056), np.float32),
        cases.make_pool(batch, (3, 1056), "float32"),
        batch,
    )
    out, pool = convolve(*problem, platform, decode_only=decode_only)
    wanted_out, wanted_pool = reference.causal_convolution(*problem)
    cases.assert_close(out, wanted_out, 1e-6)
    cases.assert_close(pool, wanted_pool, 0)


@pytest.mark.parametrize("platform", ["cpu", None, pytest.param("gpu", marks=pytest.mark.slow)])
def test_xla(platform):
    with attention_backend("xla"):
        for lengths in SCENARIOS.values():
            check(make_problem(lengths), platform)
        check(make_problem(SCENARIOS["one_prefill"], repeats=True), platform)
        cases.check_that_nan_stays_in_its_sequence(make_problem(SCENARIOS["mixed"]), platform)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_xla_decodes_in_several_turns(platform):
    problem = make_problem([1] * 66 + [0, 1], tokens=70, max_seqs=72, dtype="bfloat16")
    with attention_backend("xla"):
        check(problem, platform, decode_only=True)


@pytest.mark.slow
def test_gradients_are_those_of_the_recurrence():
    *inputs, pool, batch = make_problem([70], tokens=72, max_seqs=1, heads=(2, 2))
    inputs, pool = [np.nan_to_num(x, nan=-1) for x in inputs], np.nan_to_num(pool)

    def step(state, token):
        q, k, v, log_decay, beta = token
        state *= jnp.exp(log_decay)[:, None, None]
        state += jnp.einsum("h,hv,hk->hvk", beta, v - jnp.einsum("hvk,hk->hv", state, k), k)
        return state, jnp.einsum("hvk,hk->hv", state, q)

    def by_tokens(inputs, pool):
        state, out = lax.scan(step, pool[batch.read_slots[0]], [x[:70] for x in inputs])
        return jnp.sin(out).sum() + jnp.sin(state).sum()

    def by_chunks(inputs, pool):
        out, pool = gated_delta_rule(*inputs, pool, jax.tree.map(jnp.asarray, batch), None)
        return jnp.sin(out).sum() + jnp.sin(pool[batch.write_slots[0]]).sum()

    with jax.default_matmul_precision("highest"):
        found, wanted = (jax.jit(jax.grad(loss, (0, 1)))(inputs, pool) for loss in (by_chunks, by_tokens))
    jax.tree.map(lambda a, b: cases.assert_close(a, np.asarray(b), 1e-4), found, wanted)


@pytest.mark.slow
@pytest.mark.skipif(not ON_CPU, reason="reads the CPU's program")
@pytest.mark.parametrize("decode_only", [False, True])
def test_the_pools_are_updated_in_place(decode_only):
    *inputs, pool, batch = make_problem([1], tokens=8 if decode_only else 152)
    pools = jnp.zeros((37, *pool.shape[1:])), jnp.zeros((37, 3, 32))

    def layer(pools, batch, q, k, v, *gates):
        v, kept = causal_convolution(
            v.reshape(-1, 32), k[:4].reshape(4, 32), pools[1], batch, "cpu", decode_only=decode_only
        )
        out, pool = gated_delta_rule(
            q, k, v.reshape(-1, 4, 8), *gates, pools[0], batch, "cpu", decode_only=decode_only
        )
        return out, (pool, kept)

    hlo.assert_updated_in_place(
        jax.jit(layer, donate_argnums=0).lower(pools, batch, *inputs).compile(), pools
    )


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=needs("triton"))])
def test_kernels_of_small_heads(backend):
    platform, options = ("cpu", {}) if backend == "cpu" else ("gpu", {"interpret": ON_CPU})
    problem = functools.partial(make_problem, dims=(32, 64))
    with attention_backend(backend):
        for lengths in SCENARIOS.values():
            check(problem(lengths), platform, **options)
        check(problem(SCENARIOS["one_prefill"], repeats=True), platform, **options)
        cases.check_that_nan_stays_in_its_sequence(problem(SCENARIOS["mixed"]), platform, **options)


@needs("tpu")
def test_tpu():
    for lengths in SCENARIOS.values():
        check(make_problem(lengths, **FOR_TPU), "tpu", interpret=ON_CPU)
    cases.check_that_nan_stays_in_its_sequence(
        make_problem(SCENARIOS["mixed"], **FOR_TPU), "tpu", interpret=ON_CPU
    )


@pytest.mark.slow
@needs("tpu")
def test_tpu_with_its_memories_simulated():
    problem = make_problem(SCENARIOS["mixed"], **FOR_TPU, dtype="bfloat16")
    check(problem, "tpu", interpret=ON_CPU and pltpu.InterpretParams(uninitialized_memory="nan"))


@pytest.mark.slow
def test_tpu_lowering():
    problem = make_problem([1], heads=(16, 32), dims=(128, 128), dtype="bfloat16")
    text = cases.delta_rule("tpu").trace(*problem).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("tpu_custom_call") == 2


def test_shapes_that_do_not_fit_are_refused():
    q, k, v, log_decay, beta, pool, batch = make_problem([1])
    with pytest.raises(ValueError, match="a multiple of key_heads"):
        gated_delta_rule(q, k, v[:, :3], log_decay[:, :3], beta[:, :3], pool, batch, "cpu")
    with pytest.raises(ValueError, match=r"float32 states of shape \(4, 8, 16\)"):
        gated_delta_rule(q, k, v, log_decay, beta, pool.swapaxes(2, 3), batch, "cpu")
    with pytest.raises(ValueError, match="taps - 1"):
        causal_convolution(np.zeros((5, 6)), np.zeros((4, 6)), np.zeros((2, 4, 6)), batch, "cpu")
