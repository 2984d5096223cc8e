"""The quantised products, compiled for each chip, and a 70B model on one card."""

import re

import jax
import pytest
from jax.sharding import SingleDeviceSharding

from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.matmul.quantized.api import quantized_matmul
from tests.compile_check import hlo, shapes
from tests.compile_check.cards import CARDS
from tests.compile_check.check_mosaic import compile_kernels  # noqa: F401 (a fixture)
from tests.compile_check.check_steps import check_step
from tests.compile_check.targets import CARD, H100, MOSAIC, PLATFORM, TARGETS, with_mosaic
from tests.pallas_kernels.matmul.quantized.accelerator_cases import abstract_problem

on_h100 = pytest.mark.skipif(H100 not in TARGETS, reason="compiles for an H100")

PROBLEMS = {  # the form, the rows, the inputs, the outputs and the experts
    "awq_decode": ("awq", 8, 14336, 4096),
    "int4_chunk": ("int4", 512, 4096, 6144),
    "head": ("int8", 64, 4096, 128256),
    "gpt_oss": ("mxfp4", 256, 2880, 5760, 32),
    "deepseek_decode": ("fp8_blocks", 64, 7168, 4096, 32),
    "deepseek_prefill": ("fp8_blocks", 2048, 7168, 4096, 32),
}
# The A100 has neither TMA nor FP8, so it takes every path that the H100 does not.
IN_MOSAIC = {"h100": ["int4_chunk", "head", "gpt_oss", "deepseek_prefill"], "a100": ["awq_decode"]}
IN_TRITON = {"h100": ["awq_decode", "gpt_oss", "deepseek_prefill"], "a100": ["head", "deepseek_decode"]}


def trace_product(problem, sharding, platform="gpu"):
    arguments = jax.tree.map(lambda each: each.update(sharding=sharding), abstract_problem(*problem))
    return jax.jit(lambda x, weight, sizes: quantized_matmul(x, weight, platform, sizes)).trace(*arguments)


def assert_no_matrix_is_made(compiled, problem):
    _, _, size_in, size_out, *_ = problem
    assert compiled.memory_analysis().temp_size_in_bytes < size_in * size_out


def compile_without_mosaic(problem):
    with MOSAIC.tracing(), gpu.attention_backend("triton"):
        lowered = trace_product(problem, SingleDeviceSharding(MOSAIC.devices()[0])).lower()
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})  # as the engine has it


@with_mosaic
@pytest.mark.parametrize("name", IN_MOSAIC.get(CARD, []))
def test_in_mosaic(compile_kernels, name):  # noqa: F811
    compiled, kernels = compile_kernels(lambda sharding: trace_product(PROBLEMS[name], sharding))
    kernel, operand = kernels["quantized_matmul"], "e4m3" if "deepseek" in name else "bf16"
    assert f".f32.{operand}.{operand}" in kernel.ptx
    assert ("wgmma.mma_async" in kernel.ptx) == (CARD == "h100")
    assert kernel.spilled_bytes == 0
    assert_no_matrix_is_made(compiled, PROBLEMS[name])


@pytest.mark.parametrize("name", IN_TRITON.get(CARD, []))
def test_in_triton(name):
    compiled = compile_without_mosaic(PROBLEMS[name])
    assert "__gpu$xla.gpu.triton" in compiled.as_text()
    assert_no_matrix_is_made(compiled, PROBLEMS[name])


@on_h100
def test_many_rows_meet_fp8_in_cublas():
    assert "__cublas$lt$matmul$f8" in compile_without_mosaic(("fp8", 2048, 4096, 6144)).as_text()


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("target", TARGETS if PLATFORM == "tpu" else [], ids=str)
def test_on_a_tpu(target, name):
    with target.tracing():
        trace_product(PROBLEMS[name], SingleDeviceSharding(target.devices()[0]), "tpu").lower().compile()


@on_h100
@with_mosaic
def test_an_h100s_default_step_has_mosaics_int4_products_in_its_one_launch(tmp_path, monkeypatch):
    monkeypatch.setattr("jax._src.mesh.abstract_device_from", lambda _: CARDS[CARD])
    config = shapes.LLAMA_8B | {"num_hidden_layers": 2}
    engine = shapes.blueprint(tmp_path, config, H100, quantization="int4", fuse_weights=True)
    compiled = shapes.lower_step(engine, engine.batch.buckets[0]).compile({"xla_dump_to": str(tmp_path)})
    [thunks] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"(?m)^\d+: (\w+)", thunks.read_text()) == ["kCommandBuffer"]
    calls = [op for op in hlo.instructions(compiled) if 'custom_call_target="mosaic_gpu' in op.text]
    assert (engine.target.backend, len(calls)) == ("triton", 2 * 4)


@on_h100
def test_llama_70b_in_int4_fits_one_h100(tmp_path, monkeypatch):
    """Within the three quarters of the card that JAX takes by default."""
    monkeypatch.setattr("jax._src.mesh.abstract_device_from", lambda _: CARDS[CARD])
    engine = shapes.blueprint(tmp_path, shapes.LLAMA_70B, H100, quantization="int4", fuse_weights=True)
    assert engine.pool.max_model_len == 8192
    assert hlo.bytes_per_device(engine.model.abstract_params) < 0.55 * 70.56e9
    check_step(engine, engine.batch.buckets[-1], H100)
    print(f"The cache holds {engine.pool.num_pages * engine.batch.page_size} tokens")
