"""Pallas lowers the TPU kernel to Mosaic. That needs no libtpu, and proves less than compiling does."""

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from tests.compile_check.kernel_cases import CASES, trace_attention


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("chip", [pytest.param("TPU v5 lite", marks=pytest.mark.slow), "TPU v6 lite"])
def test_kernel_lowers_with_the_cache_aliased(chip, case):
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(chip, 1, "tpu"))):
        traced, cache = trace_attention("tpu", None, **CASES[case])
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "@tpu_custom_call" in text
    num_written = len(cache.buffers) * CASES[case].get("writes", True)
    assert text.count("#stablehlo.output_operand_alias") == num_written


def test_a_latent_beyond_the_vector_memory_is_refused():
    chip = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v4", 1, "tpu"))
    with (
        jax.sharding.use_abstract_mesh(chip),
        pytest.raises(ValueError, match=r"128 query heads of 576.*has 16"),
    ):
        trace_attention("tpu", None, **CASES["latent"])
