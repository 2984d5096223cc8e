"""The TPU's products: interpreted and lowered on a CPU, and compiled on a TPU."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from pagejax.pallas_kernels.matmul.quantized.api import quantized_matmul
from tests.pallas_kernels.attention.cases import ON_CPU, needs
from tests.pallas_kernels.matmul.quantized.accelerator_cases import FORMS, abstract_problem, check

slow = pytest.mark.slow


@needs("tpu")
@pytest.mark.parametrize(
    ("form", "num_rows", "size_in", "size_out", "grouped"),
    [
        ("w8a8", 5, 96, 40, False),
        ("awq", 81, 1152, 200, True),  # two chunks, and groups that share a block of rows
        pytest.param("w8a8", 27, 640, 520, True, marks=slow),
        pytest.param("mxfp4", 27, 320, 64, True, marks=slow),
        pytest.param("int4", 130, 256, 128, False, marks=slow),
        pytest.param("int8_with_zeros", 8, 128, 128, False, marks=slow),
        pytest.param("fp8", 8, 96, 40, False, marks=slow),
        pytest.param("fp8_static", 27, 128, 64, True, marks=slow),
        pytest.param("fp8_blocks", 27, 640, 320, True, marks=slow),
    ],
)
def test_each_form(monkeypatch, form, num_rows, size_in, size_out, grouped):
    monkeypatch.setattr("pagejax.pallas_kernels.matmul.quantized.api.reference", None)
    options = {"dtype": jnp.float32, "interpret": ON_CPU and pltpu.InterpretParams()}
    multiply = jax.jit(lambda x, weight, sizes: quantized_matmul(x, weight, "tpu", sizes, **options))
    check(multiply, form, num_rows, size_in, size_out, grouped=grouped, rounds=form == "w8a8")


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=() if form == "mxfp4" else slow) for form in FORMS]
)
def test_experts_lower_to_the_kernel(form):
    assert "@tpu_custom_call" in lowered(form, 256, 2880 if form == "mxfp4" else 7168, 2880, 32)


def test_int8_activations_meet_a_dense_weight_in_xla():
    assert "(tensor<64x4096xi8>, tensor<1024x4096xi8>) -> tensor<64x1024xi32>" in lowered(
        "w8a8", 64, 4096, 1024
    )


def lowered(*problem):
    chip = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v6 lite", 1, "tpu"))
    with jax.sharding.use_abstract_mesh(chip):
        product = jax.jit(lambda x, weight, sizes: quantized_matmul(x, weight, "tpu", sizes))
        return product.trace(*abstract_problem(*problem)).lower(lowering_platforms=("tpu",)).as_text()
