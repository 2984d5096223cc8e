"""A trainer's module as the engine's model, and the way back to Hugging Face."""

import numpy as np
import pytest
from flax import nnx

from examples.custom_model import CONFIG
from pagejax import LLM, AsyncLLM
from pagejax.models import load_model
from tests.models.dense.test_nnx import NoisyLM
from tests.support.adapters import with_random_lora
from tests.support.engines import assert_greedy, generate, greedy, prompt, small_llm

FEW = {"num_pages": 16, "max_num_seqs": 1}


def test_a_module_runs_as_it_is_now_takes_its_state_and_is_exported(folder, tmp_path):
    model = load_model(folder)
    model.norm.weight[...] *= -1
    llm = small_llm(model, num_pages=128)  # the shapes of the shared engine, whose programs are cached
    assert_greedy(model, generate(llm, "its tokenizer", greedy(4)), 4)
    for weights in (lambda: nnx.state(model), lambda: nnx.state(model, nnx.Param), lambda: model):
        model.norm.weight[...] = np.roll(model.norm.weight[...], 1) * -1
        llm.update_params(weights())
        assert_greedy(model, generate(llm, "its tokenizer", greedy(4)), 4)
    llm.save(tmp_path / "tuned", format="huggingface")
    assert (tmp_path / "tuned/model.safetensors").exists()
    np.testing.assert_array_equal(load_model(tmp_path / "tuned").norm.weight[...], model.norm.weight[...])


@pytest.mark.slow
def test_a_module_that_was_never_saved_samples_without_its_dropout(tmp_path):
    model = NoisyLM(CONFIG, nnx.Rngs(0))
    llm = small_llm(model, skip_tokenizer_init=True, **FEW)
    llm.update_params(nnx.state(model))  # with the random streams in it
    outputs = generate(llm, prompt(0, 9), greedy(4))
    assert not model.blocks[0].dropout.deterministic
    model.eval()
    assert_greedy(model, outputs, 4)
    with pytest.raises(ValueError, match=r"no config\.json"):
        llm.save(tmp_path)


@pytest.mark.slow
def test_a_module_brings_its_adapter(folder):
    """Over quantised weights, which a CPU would otherwise fuse."""
    model = with_random_lora(load_model(folder, quantization="int8"))
    assert_greedy(model, generate(small_llm(model, **FEW), prompt(0, 9), greedy(8)), 8)
    with pytest.raises(ValueError, match="would undo the changes"):
        LLM(model, fuse_weights=True)
    with pytest.raises(ValueError, match="may have no adapter"):
        LLM(model, enable_lora=True)


def test_what_cannot_apply_to_a_module_is_refused(dense):
    with pytest.raises(ValueError, match="hf_overrides has no effect"):
        LLM(dense, hf_overrides={"rope_theta": 1.0})
    with pytest.raises(ValueError, match="has no tokenizer"):
        AsyncLLM(NoisyLM(CONFIG, nnx.Rngs(0)))
