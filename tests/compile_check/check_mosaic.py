"""The Mosaic kernels, compiled for each generation of card, and what their PTX and ptxas's report say."""

import functools
import re
from typing import NamedTuple

import jax
import pytest
from jax.sharding import SingleDeviceSharding

from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.matmul.grouped import grouped_matmul
from tests.compile_check import hlo
from tests.compile_check.cards import CARDS
from tests.compile_check.kernel_cases import CASES, FP8, trace_attention
from tests.compile_check.targets import CARD, MOSAIC, with_mosaic

pytestmark = with_mosaic

LLAMA = {"heads": (32, 8, 128)}
CASES = CASES | {
    "llama": LLAMA,
    "int8_decodes": LLAMA | {"tokens": 256, "decode_only": True, "cache_dtype": "int8"},
    "fp8_decodes": LLAMA | {"tokens": 256, "decode_only": True, "cache_dtype": FP8},
    "int8_of_256": {"heads": (8, 4, 256), "cache_dtype": "int8"},
}
CASES_OF_CARD = {
    "h100": [
        "llama",
        "decodes",
        "9_on_3_of_64",
        "window_and_cap_of_256",
        "fp8_decodes",
        "sinks_of_gpt_oss",
        "heads_of_512",
        "reading_fp8_of_512",
        "latent",
        "fp8_latent_decodes",
    ],
    "a100": ["llama", "fp8_decodes"],
    "l40s": ["int8_of_256"],
    "b200": ["decodes", "fp8_latent_decodes"],
    "rtx5090": ["int8_decodes"],
}
# Scalars, and less than a thread's part of any tile. `mma` also has both its operands in registers.
MOST_SPILLED_BYTES = 32 if CARD == "h100" else 96


class Kernel(NamedTuple):
    ptx: str
    registers: int
    spilled_bytes: int


@pytest.fixture
def compile_kernels(monkeypatch, capfd):
    """Gives the compiled program and its kernels by name. `trace` takes the card's sharding."""
    for variable in ("MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_PTXAS"):
        monkeypatch.setenv(variable, "1")

    def compile_kernels(trace):
        with MOSAIC.tracing(), gpu.attention_backend("mosaic"):
            compiled = trace(SingleDeviceSharding(MOSAIC.devices()[0])).lower().compile()
        dump, kernels = "".join(capfd.readouterr()), {}
        for name, ptx in re.findall(r"(?s)\.entry (\w+?)_mosaic_gpu_kernel\((.*?)\$L__func_end", dump):
            report = (
                rf"(?s)properties for {name}_mosaic_gpu_kernel.*?(\d+) bytes spill stores.*?Used (\d+) reg"
            )
            spilled, registers = map(int, re.search(report, dump).groups())
            kernels[name] = Kernel(ptx, registers, spilled)
        architectures = re.findall(r"(?:\.target |_kernel' for ')sm_(\d+)", dump)
        assert set(architectures) == {CARDS[CARD].compute_capability.replace(".", "")}
        assert "Performance Loss" not in dump, "ptxas serialises the wgmma, or ignores setmaxnreg"
        with capfd.disabled():
            print(
                f"\n{CARD}:",
                *(
                    f"{name} {k.registers} registers, {k.spilled_bytes} B spilled;"
                    for name, k in kernels.items()
                ),
            )
        return compiled, kernels

    return compile_kernels


def assert_instructions_of_its_generation(ptx):
    has_tma, has_wgmma = CARD not in ("a100", "l40s"), CARD == "h100"
    assert ("wgmma.mma_async" in ptx, "mma.sync.aligned.m16n8k16" in ptx) == (has_wgmma, not has_wgmma)
    for instruction in ("cp.async.bulk.tensor", "mbarrier.arrive.expect_tx", "mbarrier.try_wait"):
        assert (instruction in ptx) == has_tma
    assert bool(re.search(r"cp\.async\.c[ag]\.shared\.global", ptx)) == (not has_tma)


def assert_warpgroups_take_turns(kernel):
    # With fewer registers at the start, the consumers would wait for ever for those that they ask for.
    assert kernel.registers == 168
    assert sorted(map(int, re.findall(r"setmaxnreg\S+\s+(\d+)", kernel.ptx))) == [40, 232]
    letters = {"wgmma.mma_async": "M", "mbarrier.arrive.release": "A", "wgmma.wait_group": "W", "ex2": "E"}
    order = "".join(letters[name] for name in re.findall("|".join(letters), kernel.ptx))
    # Each of the three turns is handed over between its products and the wait for them, and has no softmax.
    assert re.findall(r"M[^W]*W", re.sub("M+", "M", order)) == ["MAW"] * 3


@pytest.mark.parametrize("case", CASES_OF_CARD.get(CARD, []))
def test_attention(compile_kernels, case):
    caches = []

    def trace(sharding):
        traced, cache = trace_attention("mosaic", sharding, **CASES[case])
        caches.append(cache)
        return traced

    compiled, kernels = compile_kernels(trace)
    hlo.assert_updated_in_place(compiled, caches)
    has_prefill = not CASES[case].get("decode_only")
    names = ["paged_decode", *["paged_prefill"] * has_prefill]
    assert set(kernels) == {name + suffix for name in names for suffix in ("", "_merge")}
    for name in names:
        assert_instructions_of_its_generation(kernels[name].ptx)
    if CARD == "h100" and has_prefill and caches[0].dtype.itemsize == 2 and caches[0].head_dim <= 192:
        assert_warpgroups_take_turns(kernels["paged_prefill"])
    assert max(kernel.spilled_bytes for kernel in kernels.values()) <= MOST_SPILLED_BYTES


@pytest.mark.parametrize("tokens", [1, 2048])
def test_grouped_product(compile_kernels, tokens):
    """Qwen3-30B-A3B's gate and up."""

    def trace(sharding):
        shapes = [((8 * tokens, 2048), "bfloat16"), ((128, 2048, 1536), "bfloat16"), ((128,), "int32")]
        arguments = (jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes)
        return jax.jit(functools.partial(grouped_matmul, platform="gpu")).trace(*arguments)

    compiled, kernels = compile_kernels(trace)
    assert_instructions_of_its_generation(kernels["grouped_matmul"].ptx)
    assert kernels["grouped_matmul"].spilled_bytes == 0
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 1536, "a matrix is copied"
