"""Each example runs as written, on a tiny model."""

import re
import subprocess
import sys

import pytest

from tests.support.engines import ROOT, binary
from tests.support.tiny import write_tiny_checkpoint


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))
    environment = binary(cache=tmp_path_factory.mktemp("compiled"), JAX_DISABLE_MOST_OPTIMIZATIONS="1")["env"]

    def run(name, takes_model=True):
        command = [sys.executable, ROOT / "examples" / f"{name}.py", *[folder] * takes_model]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run


@pytest.mark.slow
def test_batch_generation(example):
    printed = example("batch_generation")
    assert (printed.count("' -> "), printed.count("logprob -")) == (2, 2)


@pytest.mark.slow
def test_priorities_and_pins(example):
    assert example("priorities_and_pins").splitlines() == [
        "urgent ended on rank 1, evicted: 0",
        "background A ended on rank 0, evicted: 0",
        "background B ended on rank 1, evicted: 1",
    ]


@pytest.mark.slow
def test_custom_policy(example):
    assert "[4, 12, 24]" in example("custom_policy")


def test_custom_model(example):
    engine, dense = re.findall(r"\[.+\]", example("custom_model", takes_model=False))
    assert engine == dense


@pytest.mark.slow
def test_policy_gradient_raises_the_reward(example):
    rewards = [
        float(value) for value in re.findall(r"reward (\S+)", example("policy_gradient", takes_model=False))
    ]
    assert rewards[0] < 0.65 and min(rewards[-3:]) > 0.9


@pytest.mark.slow
def test_grpo_lora_runs_its_rounds(example):
    """A random model has no sum to learn. tests/tunix holds GRPO with an adapter to a rising reward."""
    rewards = [float(value) for value in re.findall(r"reward (\S+)", example("grpo_lora"))]
    assert len(rewards) == 12 and all(0 < reward <= 1 for reward in rewards)
