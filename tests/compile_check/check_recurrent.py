"""The recurrent kernels at Qwen3.5-35B-A3B's sizes, and the bytes that they and XLA's own code move."""

import functools

import jax
import pytest
from jax.sharding import SingleDeviceSharding

from pagejax.models.layers.delta_net import DeltaRecurrence
from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.pallas_kernels.recurrent.convolution import causal_convolution
from pagejax.pallas_kernels.recurrent.delta_rule import gated_delta_rule
from tests.compile_check import hlo, traffic
from tests.compile_check.targets import CARD, MOSAIC, PLATFORM, TARGETS, with_mosaic

MOST_TRAFFIC = 1.3  # times the bytes that must move
PHASES = {"decode": (64, 64), "prefill": (1, 2048)}  # sequences and tokens
XLA_CHUNK = 128


def compile_and_measure(target, backend, operation, phase):
    """The program, and the bytes that it moves over those of its inputs, its outputs and the live states."""
    (seqs, tokens), sharding = PHASES[phase], SingleDeviceSharding(target.devices()[0])

    def array(*shape, dtype="bfloat16"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    floats, ints = (functools.partial(array, dtype=dtype) for dtype in ("float32", "int32"))
    options = {"platform": target.platform, "decode_only": phase == "decode"}
    if operation == "convolution":
        inputs, pool = [array(tokens, 8192), floats(4, 8192)], floats(137, 3, 16, 512)
        function = functools.partial(
            causal_convolution, parts=DeltaRecurrence("silu").parts(16, 32, 128, 128)
        )
    else:
        inputs = [*(array(tokens, heads, 128) for heads in (16, 16, 32)), *[floats(tokens, 32)] * 2]
        function, pool = gated_delta_rule, floats(137, 32, 128, 128)
    batch = RecurrentBatch(ints(seqs + 1), ints(), ints(seqs), ints(seqs))
    with target.tracing(), gpu.attention_backend(backend):
        step = jax.jit(functools.partial(function, **options), donate_argnums=len(inputs))
        compiled = step.trace(*inputs, pool, batch).lower().compile()
    hlo.assert_updated_in_place(compiled, pool)
    least = hlo.bytes_per_device((inputs, compiled.out_info[0])) + 2 * seqs * hlo.bytes_per_device(pool) / 137
    return compiled, 1 + traffic.temporary_bytes(compiled, turns=-(-tokens // XLA_CHUNK)) / least


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("operation", ["convolution", "delta_rule"])
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_kernel_is_where_xla_moves_too_much(target, operation, phase, capsys):
    backends = ["xla", target.backend, *["mosaic"] * (PLATFORM == "cuda" and not gpu.why_unusable("mosaic"))]
    ratios = {backend: compile_and_measure(target, backend, operation, phase)[1] for backend in backends}
    with capsys.disabled():
        print(f"\n{target.name} {operation} {phase}:", *(f"{name} {x:.2f};" for name, x in ratios.items()))
    if PLATFORM == "cuda":  # a TPU's programs have yet to be read
        assert ratios.pop("xla") > MOST_TRAFFIC >= max(ratios.values())


@with_mosaic
@pytest.mark.skipif(CARD not in ("a100", "b200", "rtx5090"), reason="the H100 has its own test")
@pytest.mark.parametrize("operation", ["convolution", "delta_rule"])
def test_mosaic_on_other_generations(operation):
    assert compile_and_measure(MOSAIC, "mosaic", operation, "prefill")[1] <= MOST_TRAFFIC
