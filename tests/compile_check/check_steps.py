"""The engine's whole step, with its default options, compiled for each chip and for slices of several."""

import math
import re

import pytest

from tests.compile_check import hlo, shapes
from tests.compile_check.cards import CARDS
from tests.compile_check.targets import CARD, GIB, H100, MOSAIC, TARGETS, V5E, V6E, with_mosaic

every_target = pytest.mark.parametrize("target", TARGETS, ids=str)
on_v6e = pytest.mark.skipif(V6E not in TARGETS, reason="compiles for a TPU slice")

# As many of its 32 layers as fit beside one sequence of 128k tokens, rounded down.
LLAMA_8B_LAYERS = {(V5E, "auto"): 8, (V6E, "auto"): 24, (V5E, "int8"): 12, (V6E, "int8"): 32}
LLAMA_8B_LAYERS |= {(H100, "auto"): 32, (H100, "int8"): 32}


def largest_decode(engine):
    return [bucket for bucket in engine.batch.buckets if bucket.decode_only][-1]


def check_step(engine, bucket, target):
    """What holds for every step. Returns the compiled program."""
    compiled = shapes.lower_step(engine, bucket).compile()
    caches = engine.abstract_state.caches
    assert (engine.target.backend, engine.target.interpret) == (target.backend, False)
    hlo.assert_updated_in_place(compiled, caches)
    assert not hlo.gathered_weights(compiled)
    assert not hlo.gathered_caches(compiled, caches)

    peak = hlo.peak_bytes(compiled) + hlo.bytes_per_device(engine.abstract_tables)
    weights, pool = hlo.bytes_per_device(engine.model.abstract_params), hlo.bytes_per_device(caches)
    print(f"GiB a device: weights {weights / GIB:.2f}, cache {pool / GIB:.2f}, peak {peak / GIB:.2f}")
    assert weights + pool < peak <= engine.options.gpu_memory_utilization * target.memory_bytes
    return compiled


def across_ranks(compiled, engine):
    """The collectives along the data axis, but for one of the sampled tokens after the layers."""
    num_sampled = engine.target.num_ranks * engine.batch.max_num_seqs
    return [
        op
        for op in hlo.collectives(compiled)
        if hlo.crosses_ranks(op, engine.target.mesh)
        and ("/layer_" in op.scope or any(math.prod(dims) > num_sampled for _, dims in op.results))
    ]


@every_target
@pytest.mark.parametrize(("kv_cache_dtype", "bucket"), [("auto", -1), ("auto", 0), ("int8", 0)])
def test_smollm2(tmp_path, target, kv_cache_dtype, bucket):
    engine = shapes.blueprint(tmp_path, shapes.SMOLLM2, target, kv_cache_dtype=kv_cache_dtype)
    check_step(engine, engine.batch.buckets[bucket], target)


@every_target
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_llama_8b_at_128k(tmp_path, target, kv_cache_dtype):
    config = shapes.LLAMA_8B | {"num_hidden_layers": LLAMA_8B_LAYERS[target, kv_cache_dtype]}
    engine = shapes.blueprint(tmp_path, config, target, kv_cache_dtype=kv_cache_dtype)
    assert engine.pool.max_model_len == 128 * 1024
    check_step(
        engine, engine.batch.buckets[-1] if kv_cache_dtype == "auto" else largest_decode(engine), target
    )


TWO_EXPERT_LAYERS = shapes.QWEN3_30B_A3B | {"num_hidden_layers": 2}
MOSAIC_STEPS = {  # the model, and whether the step is one of decodes
    "h100": {"llama_8b": (shapes.LLAMA_8B, True), "experts": (TWO_EXPERT_LAYERS, False)},
    "a100": {"experts": (TWO_EXPERT_LAYERS, True)},
}.get(CARD, {})


@with_mosaic
@pytest.mark.parametrize("step", MOSAIC_STEPS)
def test_a_step_in_mosaic(tmp_path, monkeypatch, step):
    target, (config, is_decode) = MOSAIC, MOSAIC_STEPS[step]
    # A compile-only device does not tell its capability, so Mosaic would take every one for a Hopper.
    monkeypatch.setattr("jax._src.mesh.abstract_device_from", lambda _: CARDS[target.name])
    engine = shapes.blueprint(tmp_path, config, target, attention_backend="mosaic")
    compiled = check_step(engine, largest_decode(engine) if is_decode else engine.batch.buckets[-1], target)
    calls = [op for op in hlo.instructions(compiled) if op.opcode == "custom-call"]
    assert not any("triton" in op.text.partition("custom_call_target=")[2][:40] for op in calls)
    kernels = {name for op in calls if "mosaic_gpu" in op.text for name in op.scope.split("/")}
    expected = {"paged_decode", "paged_decode_merge"}
    expected |= set() if is_decode else {"paged_prefill", "paged_prefill_merge"}
    expected |= {"grouped_matmul"} if "num_experts" in config else set()
    assert {name for name in kernels if name.startswith(("paged_", "grouped_"))} - {
        "paged_attention"
    } == expected


@with_mosaic
@pytest.mark.skipif(CARD != "h100", reason="XLA's passes are the same for every card")
@pytest.mark.parametrize("backend", ["triton", "mosaic"])
def test_a_step_is_one_launch_with_four_products_a_layer(tmp_path, monkeypatch, backend):
    monkeypatch.setattr("jax._src.mesh.abstract_device_from", lambda _: CARDS[CARD])
    config = shapes.LLAMA_8B | {"num_hidden_layers": 2}
    engine = shapes.blueprint(tmp_path, config, H100, attention_backend=backend, fuse_weights=True)
    compiled = shapes.lower_step(engine, engine.batch.buckets[0]).compile({"xla_dump_to": str(tmp_path)})
    [thunks] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"(?m)^\d+: (\w+)", thunks.read_text()) == ["kCommandBuffer"]
    assert sum("__cublas" in op.text and "/layer_1/" in op.scope for op in hlo.instructions(compiled)) == 4


@every_target
def test_adapters(tmp_path, target):
    config = shapes.LLAMA_8B | {"num_hidden_layers": 2}
    engine = shapes.blueprint(tmp_path, config, target, enable_lora=True, max_loras=8, max_model_len=8192)
    check_step(engine, largest_decode(engine), target)


@on_v6e
def test_llama_70b_on_eight_chips(tmp_path):
    """Its 131 GiB of weights fit only as one rank."""
    engine = shapes.blueprint(tmp_path, shapes.LLAMA_70B, V6E, tensor_parallel_size=8)
    assert engine.pool.max_model_len == 8192
    assert hlo.bytes_per_device(engine.model.abstract_params) < 1.001 * 2 * 70.56e9 / 8
    check_step(engine, engine.batch.buckets[-1], V6E)


@on_v6e
def test_qwen3_8b_at_32k(tmp_path):
    engine = shapes.blueprint(tmp_path, shapes.QWEN3_8B, V6E)
    assert engine.pool.max_model_len == 32 * 1024
    check_step(engine, engine.batch.buckets[-1], V6E)


@on_v6e
def test_ranks_of_a_dense_model_exchange_nothing_in_the_layers(tmp_path):
    engine = shapes.blueprint(tmp_path, shapes.QWEN3_8B, V6E, data_parallel_size=2, tensor_parallel_size=4)
    assert hlo.bytes_per_device(engine.model.abstract_params) < 1.001 * 2 * 8.2e9 / 4
    assert not across_ranks(check_step(engine, engine.batch.buckets[-1], V6E), engine)


@on_v6e
def test_qwen3_30b_a3b_with_expert_parallelism(tmp_path):
    layout = {"data_parallel_size": 2, "tensor_parallel_size": 4, "enable_expert_parallel": True}
    engine = shapes.blueprint(tmp_path, shapes.QWEN3_30B_A3B, V6E, **layout)
    assert engine.pool.max_model_len == 40960
    # 29 billion weights are the experts', over all 8 devices; each rank holds the other 1.6 over its 4.
    assert hlo.bytes_per_device(engine.model.abstract_params) < 2 * (29e9 / 8 + 1.6e9 / 4)
    assert across_ranks(check_step(engine, engine.batch.buckets[-1], V6E), engine)
