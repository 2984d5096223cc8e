"""What users expect of any NNX module."""

import jax
import numpy as np
import pytest
from flax import nnx

from examples.custom_model import CONFIG, ParallelLM
from pagejax.models import load_model, open_model, register_model, run_layer
from pagejax.models.layers.block import Block
from tests.models.reference import TOKEN_IDS, assert_matches_transformers
from tests.models.tiers import slow
from tests.support.tiny import write_json

IDS = TOKEN_IDS[None]


class NoisyLayer(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, attend, index, x):
        heads = x.reshape(len(x), 4, -1)
        return x + self.dropout(attend(index, heads, heads, heads).reshape(x.shape))


class NoisyLM(ParallelLM):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.blocks = nnx.List([NoisyLayer(rngs) for _ in self.blocks])

    def hidden_states(self, token_ids, positions, attend):
        x = self.tokens(token_ids)
        for index, block in enumerate(self.blocks):
            x = run_layer(block, attend, index, x)
        return self.norm(x)


class SowingBlock(Block):
    def feed_forward(self, x, *more):
        self.sow(nnx.Intermediate, "residual", x)
        return super().feed_forward(self.perturb("probe", x), *more)


def test_dropout_draws_anew_in_each_call_and_not_in_eval():
    model, ids = NoisyLM(CONFIG, nnx.Rngs(0)), IDS % 256
    again = nnx.clone(model)
    first = model(ids)
    assert np.abs(np.asarray(first) - np.asarray(model(ids))).max() > 0.1
    np.testing.assert_array_equal(again(ids), first)
    model.eval()
    np.testing.assert_array_equal(model(ids), model(ids))
    assert "blocks" not in model.params


@pytest.mark.slow
def test_a_layer_that_is_computed_again_drops_the_same_elements():
    ids = np.tile(IDS % 256, (12, 1))

    def gradient(remat):
        loss = nnx.jit(nnx.grad(lambda model: model.token_logprobs(ids, remat=remat).mean()))
        grads = loss(model := NoisyLM(CONFIG, nnx.Rngs(0)))
        assert model.blocks[1].dropout.rngs.count[...] == 1
        return grads["tokens"]["embedding"][...]

    np.testing.assert_allclose(gradient(True), gradient(False), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_registered_model_with_dropout_loads_in_eval_mode(tmp_path):
    register_model("NoisyLM", NoisyLM)
    write_json(tmp_path / "config.json", CONFIG | {"architectures": ["NoisyLM"]})
    model, ids = load_model(open_model(tmp_path, "dummy")), IDS % 256
    np.testing.assert_array_equal(model(ids), model(ids))
    model.train()
    assert (model(ids) != model(ids)).any()


def test_capture_sees_every_submodule_and_leaves_the_model_as_it_was(case_folder):
    model = load_model(case_folder("llama"))
    before = jax.tree.structure(model)
    capture = nnx.capture(
        lambda model: model(IDS, return_hidden_states="all"),
        nnx.Intermediate,
        method_outputs=nnx.Intermediate,
    )
    (logits, hidden), found = nnx.jit(capture)(model)
    assert_matches_transformers(np.asarray(logits)[0], "llama")
    assert found["layers"][1]["mlp"]["up_proj"]["__call__"][0].shape == (24, 128)
    outputs = (found["embed_tokens"], found["layers"][0], found["norm"])
    np.testing.assert_array_equal([each["__call__"][0] for each in outputs], np.concatenate(hidden))
    with pytest.raises(ValueError, match="must be integers"):
        nnx.capture(model, nnx.Intermediate)(IDS / 2)
    assert jax.tree.structure(model) == before


@pytest.mark.slow
def test_sow_and_perturb_in_a_layer_of_ones_own(case_folder):
    model = load_model(case_folder("mixtral"))
    model.layers[1].__class__ = SowingBlock

    def loss(model):
        return model.token_logprobs(IDS).mean()

    value, probes, sown = nnx.jit(nnx.capture(loss, nnx.Perturbation, nnx.Intermediate))(model)
    assert sown["layers"][1]["residual"][0].shape == (24, 64)
    gradient = jax.grad(lambda probes, model: nnx.capture(loss, init=probes)(model), argnums=(0, 1))
    grads, _ = jax.jit(gradient)(probes, model)
    assert np.abs(grads["layers"][1]["probe"][:-1]).max(axis=1).min() > 0
    with pytest.warns(DeprecationWarning):  # outside of a capture, Flax keeps them on the module
        np.testing.assert_allclose(loss(model), value, atol=1e-5)
    np.testing.assert_allclose(model.layers[1].residual[0], sown["layers"][1]["residual"][0], atol=1e-5)
    assert "residual" not in model.params["layers"]["1"]


@pytest.mark.parametrize("case", ["gemma2", slow("gemma4_text")])
def test_inputs_embeds(case, case_folder):
    model = load_model(case_folder(case))
    embeds, ids = model.embed(IDS), IDS if case == "gemma4_text" else None
    logits = np.asarray(model(ids, inputs_embeds=embeds))
    assert_matches_transformers(logits[0], case)
    assert np.abs(model(ids, inputs_embeds=-np.asarray(embeds)) - logits).max() > 0.1
    with pytest.raises(ValueError, match="needs token_ids beside inputs_embeds"):
        (model.token_logprobs if ids is None else model)(None, inputs_embeds=embeds)


def test_what_a_custom_model_does_not_provide_is_refused():
    model = ParallelLM(CONFIG, nnx.Rngs(0))
    with pytest.raises(ValueError, match="no parameter inputs_embeds"):
        model(inputs_embeds=np.ones((1, 2, 64)))
    with pytest.raises(ValueError, match="must call its layers with run_layer"):
        model(IDS % 256, return_hidden_states="all")
