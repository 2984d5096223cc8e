"""Every backend of the convolution and of the delta rule, against the token-by-token reference."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.recurrent.convolution import causal_convolution
from pagejax.pallas_kernels.recurrent.delta_rule import gated_delta_rule
from pagejax.pallas_kernels.recurrent.formulas import Part
from tests.compile_check import hlo
from tests.pallas_kernels.attention.cases import ON_CPU, needs
from tests.pallas_kernels.recurrent import cases
from tests.pallas_kernels.recurrent.cases import SCENARIOS, check, check_convolution, make_problem, running

slow = pytest.mark.slow
on_a_cpu = pytest.mark.skipif(not ON_CPU, reason="needs a CPU")
on_a_card = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")

REAL = {"heads": (16, 32), "dims": (128, 128), "dtype": "bfloat16"}
# The least that each serves.
SIZES = {
    "triton": {"heads": (2, 4), "dims": (32, 64)},
    "mosaic": {"heads": (1, 2), "dims": (128, 64), "dtype": "bfloat16"},
    "tpu": {"dims": (128, 128)},
}


def backends(*names, quick=()):
    marks = {name: [on_a_cpu] if name == "cpu" else [needs(name)] * (name in SIZES) for name in names}
    return [pytest.param(name, marks=marks[name] + [slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize("backend", backends("cpu", "xla", "triton", "mosaic", quick=("cpu", "triton")))
def test_convolution(backend):
    with running(backend) as options:
        for lengths in [SCENARIOS["mixed"]] if backend == "mosaic" and ON_CPU else SCENARIOS.values():
            check_convolution(lengths, heads=(8, 12) if backend == "cpu" else (4, 4), **options)


@pytest.mark.parametrize("backend", backends("xla", "triton", quick=["xla"]))
def test_convolution_of_decodes(backend):
    with running(backend) as options:
        check_convolution(SCENARIOS["decodes"], tokens=8, dtype="bfloat16", decode_only=True, **options)


@pytest.mark.parametrize("backend", backends("cpu", "dense", "xla", *SIZES, quick=("cpu", "triton")))
def test_delta_rule(backend):
    sizes, is_slow = SIZES.get(backend, {}), backend == "mosaic" and ON_CPU
    with running(backend) as options:
        for lengths in [SCENARIOS["mixed"]] if is_slow else SCENARIOS.values():
            check(make_problem(lengths, **sizes), **options)
        check(make_problem(SCENARIOS["one_prefill"], **sizes, repeats=True), **options)
        cases.check_that_nan_stays_in_its_sequence(make_problem([3, 5, 4, 1], **sizes), **options)


@slow
def test_xla_decodes_in_several_turns():
    problem = make_problem([1] * 66 + [0, 1], tokens=70, max_seqs=72, dtype="bfloat16")
    with running("xla") as options:
        check(problem, decode_only=True, **options)


@slow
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
        return jnp.sin(out[:70]).sum() + jnp.sin(pool[batch.write_slots[0]]).sum()

    with jax.default_matmul_precision("highest"):
        found, wanted = (jax.jit(jax.grad(loss, (0, 1)))(inputs, pool) for loss in (by_chunks, by_tokens))
    jax.tree.map(lambda a, b: cases.assert_close(a, np.asarray(b), 1e-4), found, wanted)


@slow
@on_a_cpu
@pytest.mark.parametrize("kernels", ["on", "off"])
def test_a_cpu_updates_the_pools_in_place(kernels, monkeypatch):
    monkeypatch.setenv("PAGEJAX_CPU_KERNELS", kernels)
    problem = make_problem(SCENARIOS["mixed"])
    q, k, _, *gates, pool, batch = problem
    pools, parts = (jnp.zeros((37, *pool.shape[1:])), jnp.zeros((37, 3, 128))), [Part(4, 32, jnp.sin)]

    def layer(pools, batch, x, weight, q, k, *gates):
        [v], kept = causal_convolution(x, weight, pools[1], batch, parts, "cpu")
        out, pool = gated_delta_rule(q, k, v, *gates, pools[0], batch, "cpu")
        return out, (pool, kept)

    arguments = (pools, batch, jnp.zeros((len(q), 128)), jnp.zeros((4, 128)), q, k, *gates)
    compiled = jax.jit(layer, donate_argnums=0).lower(*arguments).compile()
    assert ("pagejax_delta_rule" in compiled.as_text()) == (kernels == "on")
    hlo.assert_updated_in_place(compiled, pools)


@slow
@on_a_cpu
def test_a_cpu_with_heads_that_are_no_whole_vectors():
    check(make_problem(SCENARIOS["mixed"], dims=(12, 5)), platform="cpu")


@slow
@needs("tpu")
def test_tpu_with_its_memories_simulated():
    problem = make_problem([1, 130, 3], heads=(1, 2), dims=(128, 128), dtype="bfloat16")
    with running("tpu", interpret=pltpu.InterpretParams(uninitialized_memory="nan")) as options:
        check(problem, **options)


def test_tpu_lowering():
    traced = cases.delta_rule.trace(*make_problem([1], tokens=8, max_seqs=1, **REAL), platform="tpu")
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 2


@slow
@needs("mosaic")
def test_mosaic_before_hopper_with_fewer_tokens_than_a_chunk():
    problem = make_problem([2, 1, 9], tokens=13, heads=(1, 1), dims=(64, 128), dtype="float16")
    with running("mosaic", "l40s") as options:
        check(problem, **options)


@slow
@on_a_cpu
@needs("mosaic")
def test_mosaic_has_no_race():
    from pagejax.pallas_kernels.mosaic.machine import plgpu

    with running("mosaic", interpret=plgpu.InterpretGPUParams(detect_races=True)) as options:
        check(make_problem([140, 1, 5], **SIZES["mosaic"] | {"heads": (1, 1)}), **options)
    callbacks = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    assert not callbacks.get_races().races_found


@on_a_card
@pytest.mark.parametrize("decode_only", [False, True])
@pytest.mark.parametrize("backend", backends("triton", "mosaic", quick=SIZES))
def test_real_sizes(backend, decode_only):
    lengths = [1] * 70 if decode_only else [1, 700, 1, 1, 129, *range(1, 15), 64]
    sizes = {"tokens": 72 if decode_only else 1024, "max_seqs": 72}
    problem = make_problem(lengths, **sizes, **REAL)
    with running(backend) as options:
        options["decode_only"] = decode_only
        check_convolution(lengths, **sizes, heads=(32, 32), dim=128, dtype="bfloat16", **options)
        check(problem, **options)
        first, *others = (cases.delta_rule(*problem, **options) for _ in range(4))
    for other in others:  # a race shows as a difference
        for found, wanted in zip(other, first, strict=True):
            np.testing.assert_array_equal(np.asarray(found, np.float32), np.asarray(wanted, np.float32))


def test_shapes_that_do_not_fit_are_refused():
    q, k, v, log_decay, beta, pool, batch = make_problem([1])
    with pytest.raises(ValueError, match="a multiple of key_heads"):
        gated_delta_rule(q, k, v[:, :3], log_decay[:, :3], beta[:, :3], pool, batch, "cpu")
    with pytest.raises(ValueError, match=r"float32 states of shape \(4, 32, 16\)"):
        gated_delta_rule(q, k, v, log_decay, beta, pool.swapaxes(2, 3), batch, "cpu")
    x, weight, kept = (jnp.zeros(shape) for shape in [(5, 6), (4, 6), (2, 4, 6)])
    with pytest.raises(ValueError, match="taps - 1"):
        causal_convolution(x, weight, kept, batch, [Part(2, 3, jnp.sin)], "cpu")
