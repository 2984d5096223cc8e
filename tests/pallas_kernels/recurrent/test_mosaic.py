"""The delta rule's Mosaic kernels: interpreted on a CPU, and on a card at a real model's sizes too."""

import importlib

import numpy as np
import pytest

from pagejax.pallas_kernels.gpu import attention_backend
from tests.pallas_kernels.attention.cases import ON_CPU, needs, on_card
from tests.pallas_kernels.recurrent import cases
from tests.pallas_kernels.recurrent.cases import SCENARIOS, check, make_problem


@pytest.fixture(autouse=True)
def _in_mosaic():
    with attention_backend("mosaic"):
        yield


pytestmark = needs("mosaic")
interpreted = pytest.mark.skipif(not ON_CPU, reason="needs the CPU's interpreter")
on_a_card = pytest.mark.skipif(ON_CPU, reason="needs a GPU")

SMALL = {"heads": (1, 2), "dims": (128, 64), "dtype": "bfloat16"}
REAL = {"heads": (16, 32), "dims": (128, 128), "dtype": "bfloat16"}


@pytest.mark.parametrize(
    "scenario",
    [name if name == "mixed" else pytest.param(name, marks=pytest.mark.slow) for name in SCENARIOS],
)
def test_delta_rule(scenario):
    with on_card("h100"):
        check(make_problem(SCENARIOS[scenario], **SMALL), "gpu", interpret=ON_CPU)


@pytest.mark.slow
def test_delta_rule_with_keys_that_repeat():
    with on_card("h100"):
        check(make_problem([152], **SMALL, repeats=True), "gpu", interpret=ON_CPU)


@pytest.mark.slow
def test_delta_rule_keeps_nan_in_its_sequence():
    with on_card("h100"):
        problem = make_problem([3, 5, 4, 1], **SMALL)
        cases.check_that_nan_stays_in_its_sequence(problem, "gpu", interpret=ON_CPU)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["l40s", "b200"] if ON_CPU else ["its own"])
def test_delta_rule_with_fewer_tokens_than_a_chunk(card):
    problem = make_problem([2, 1, 9], tokens=13, heads=(2, 2), dims=(64, 128), dtype="float16")
    with on_card(card):
        check(problem, "gpu", interpret=ON_CPU)


@pytest.mark.slow
@interpreted
def test_delta_rule_has_no_race():
    from pagejax.pallas_kernels.mosaic.machine import plgpu

    with on_card("h100"):
        problem = make_problem([140, 1, 5], **SMALL | {"heads": (1, 1)})
        check(problem, "gpu", interpret=plgpu.InterpretGPUParams(detect_races=True))
    callbacks = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")
    assert not callbacks.get_races().races_found


@on_a_card
@pytest.mark.parametrize("decode_only", [False, True])
def test_delta_rule_at_real_sizes(decode_only):
    lengths = [1] * 70 if decode_only else [1, 700, 1, 1, 129, *range(1, 15), 64]
    problem = make_problem(lengths, tokens=72 if decode_only else 1024, max_seqs=72, **REAL)
    check(problem, "gpu", decode_only=decode_only)
    first, *others = (cases.delta_rule("gpu", decode_only=decode_only)(*problem) for _ in range(4))
    for other in others:
        for found, wanted in zip(other, first, strict=True):
            np.testing.assert_array_equal(np.asarray(found, np.float32), np.asarray(wanted, np.float32))
