"""The GPU's products: interpreted on a CPU, and compiled on a card."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.matmul.quantized import api
from pagejax.pallas_kernels.matmul.quantized.api import quantized_matmul
from pagejax.pallas_kernels.matmul.quantized.gpu import choice
from tests.compile_check.cards import CARDS
from tests.pallas_kernels.attention.cases import ON_CPU, needs, on_card
from tests.pallas_kernels.matmul.quantized.accelerator_cases import FORMS, abstract_problem, check

slow = pytest.mark.slow
# The form, the rows, the inputs, the outputs, and whether there are experts.
CASES = [
    ("awq", 5, 1024, 128, False),  # split among programs
    ("fp8_blocks", 27, 256, 256, True),
    pytest.param("mxfp4", 27, 320, 64, True, marks=slow),  # the last step is short, as gpt-oss's is
    pytest.param("int4", 130, 1280, 128, False, marks=slow),  # two tall tiles, and the ring goes round
    pytest.param("int8", 8, 768, 192, False, marks=slow),
    pytest.param("int8_with_zeros", 27, 256, 64, True, marks=slow),
    pytest.param("fp8", 3, 512, 64, False, marks=slow),
    pytest.param("fp8_static", 27, 256, 64, True, marks=slow),
    pytest.param("fp8_weights_only", 16, 256, 192, False, marks=slow),
]


@pytest.fixture
def in_dialect(monkeypatch):
    """Gives the product in one dialect's kernel, with nothing to fall back on."""

    def in_dialect(dialect, card):
        def multiply(x, weight, sizes):
            with on_card(card), gpu.attention_backend(dialect):
                product = functools.partial(
                    quantized_matmul, platform="gpu", dtype=jnp.float32, interpret=ON_CPU
                )
                return jax.jit(lambda x, weight, sizes: product(x, weight, group_sizes=sizes))(
                    x, weight, sizes
                )

        other = "triton" if dialect == "mosaic" else "mosaic"
        monkeypatch.setattr(choice, "why_unusable", lambda name: name == other)
        monkeypatch.setattr(api, "reference", None)
        return multiply

    return in_dialect


def rounds(form, card="h100"):
    with on_card(card):
        return FORMS[form][3].get("activations") == "fp8" and gpu.current_card().capability >= (8, 9)


@pytest.mark.parametrize(("form", "num_rows", "size_in", "size_out", "grouped"), CASES)
@pytest.mark.parametrize("dialect", [pytest.param(name, marks=needs(name)) for name in gpu.DIALECTS])
def test_each_form(in_dialect, dialect, form, num_rows, size_in, size_out, grouped):
    check(
        in_dialect(dialect, "h100"), form, num_rows, size_in, size_out, grouped=grouped, rounds=rounds(form)
    )


@slow
@pytest.mark.parametrize(("form", "card"), [("int8_with_zeros", "b200"), ("fp8_blocks", "a100")])
@pytest.mark.parametrize("dialect", [pytest.param(name, marks=needs(name)) for name in gpu.DIALECTS])
def test_float16_on_other_cards(in_dialect, dialect, form, card):
    multiply = in_dialect(dialect, card)
    check(multiply, form, 9, 256, 128, grouped=False, rounds=rounds(form, card), dtype=jnp.float16)


@pytest.mark.skipif(ON_CPU, reason="too large to interpret")
@pytest.mark.parametrize(
    ("form", "num_rows", "size_in", "size_out", "grouped"),
    [
        ("int4", 1, 14336, 4096, False),
        ("awq", 512, 4096, 6144, False),
        ("int8", 64, 4096, 16384, False),
        ("fp8", 64, 4096, 6144, False),
        ("mxfp4", 256, 2880, 5760, True),
        ("fp8_blocks", 1024, 7168, 2048, True),
    ],
)
@pytest.mark.parametrize("dialect", [pytest.param(name, marks=needs(name)) for name in gpu.DIALECTS])
def test_a_full_card(in_dialect, dialect, form, num_rows, size_in, size_out, grouped):
    multiply = in_dialect(dialect, "h100")
    check(multiply, form, num_rows, size_in, size_out, grouped=grouped, rounds=rounds(form))


@slow
@needs("triton")
def test_triton_serves_sides_of_any_length(in_dialect):
    check(in_dialect("triton", "l40s"), "awq", 27, 200, 50, grouped=True, rounds=False)


@needs("xla")
@pytest.mark.parametrize("form", ["fp8", pytest.param("fp8_static", marks=slow)])
def test_many_rows_meet_fp8_in_xla(form):
    multiply = jax.jit(lambda x, weight, _: quantized_matmul(x, weight, "gpu", dtype=jnp.float32))
    check(multiply, form, 512, 64, 32, grouped=False, rounds=rounds(form))


@pytest.mark.parametrize(
    ("card", "backend", "problem", "expected"),
    [
        ("a100", "triton", ("fp8", 256, 256, 64), "triton"),
        ("l40s", "triton", ("fp8", 512, 256, 64), "xla in fp8"),
        ("l40s", "triton", ("fp8_blocks", 512, 256, 128), "triton in fp8"),
        ("h100", "triton", ("int4", 8, 256, 64), "triton"),
        ("h100", "triton", ("int4", 512, 256, 64), "xla"),
        ("h100", "auto", ("fp8", 8, 256, 64), "triton in fp8"),
        ("a100", "auto", ("int4", 8, 256, 64), "triton"),
        pytest.param("h100", "auto", ("int4", 1024, 256, 64), "mosaic", marks=needs("mosaic")),
        ("h100", "triton", ("fp8", 8, 256, 64, 0, jnp.float32), "xla"),
        pytest.param("h100", "mosaic", ("fp8", 8, 576, 64), "triton in fp8", marks=needs("mosaic")),
        pytest.param("h100", "mosaic", ("int4", 8, 256, 50), "triton", marks=needs("mosaic")),
        pytest.param("l40s", "mosaic", ("fp8", 2048, 256, 64, 4), "mosaic in fp8", marks=needs("mosaic")),
        pytest.param("b200", "mosaic", ("fp8_blocks", 8, 256, 128), "mosaic in fp8", marks=needs("mosaic")),
        pytest.param("a100", "mosaic", ("mxfp4", 8, 256, 64, 4), "mosaic", marks=needs("mosaic")),
    ],
)
def test_which_code_serves(card, backend, problem, expected):
    if gpu.why_unusable("triton") and (backend != "mosaic" or "triton" in expected):
        pytest.skip("this JAX has no Triton")
    x, weight, sizes = abstract_problem(*problem)
    with CARDS[card].as_triton_knows_it().tracing(), gpu.attention_backend(backend):
        traced = jax.jit(lambda x, w, sizes: quantized_matmul(x, w, "gpu", sizes)).trace(x, weight, sizes)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    targets = "".join(re.findall(r"custom_call @([\w$.]+)", text))
    code = next((name for name in gpu.DIALECTS if name in targets), "xla")
    assert code + " in fp8" * bool(re.search(r"convert .*xf32>\) -> .*f8E4M3FN", text)) == expected
