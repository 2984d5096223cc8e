"""Packed rows, logprobs in pieces, replayed experts, and the memory of a gradient."""

import jax
import numpy as np
import pytest

from benchmarks.train_memory import gradient_bytes
from pagejax.models import load_model, open_model
from pagejax.models.dense import forward
from tests.models.reference import FIXTURES, RECENT_CASES, TOKEN_IDS, assert_matches_transformers, write_case
from tests.models.tiers import slow, slow_except
from tests.support import mixed_model
from tests.support.tiny import write_tiny_checkpoint

IDS = TOKEN_IDS[None]


def packed_row(before):
    """Another sequence, a gap of padding, the recorded one, and one more."""
    ids = np.concatenate([np.arange(before) % 500, [7, 7], TOKEN_IDS, [1, 2, 3]])[None]
    segments = np.repeat([5, 0, 2, 5], [before, 2, len(TOKEN_IDS), 3])[None]
    return ids, segments, slice(before + 2, -3)


@pytest.mark.parametrize(
    ("case", "before"),
    [("qwen3_5_text", 50), slow("gemma4_text", 250), slow("gpt_oss", 250), slow("deepseek_v3", 250)],
)
def test_a_packed_sequence_has_transformers_logprobs_and_gradient(case, before, case_folder, tmp_path):
    """It crosses the edge of a chunk of the recurrence, or of a block of attention."""
    assert case in RECENT_CASES
    model, direction = load_model(case_folder(case)), load_model(write_case(tmp_path, case, seed=1)).params
    ids, segments, own = packed_row(before)

    def loss(params):
        logprobs = model.with_params(params).token_logprobs(ids, segments > 0, segment_ids=segments)[0]
        return logprobs[own.start : -3].mean(), logprobs

    gradients, logprobs = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(model.params))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))
    with np.load(FIXTURES / "tiny_training.npz") as expected:
        np.testing.assert_allclose(logprobs[own.start : -3], expected[f"{case}.logprobs"], rtol=0, atol=1e-4)
        np.testing.assert_allclose(slope, expected[f"{case}.slope"], rtol=0, atol=1e-4)
    assert np.flatnonzero(logprobs == 0).tolist() == [before - 1, before, before + 1, len(logprobs) - 3]


def test_positions_alone_pack_a_row_that_is_longer_than_the_model(case_folder):
    ids, _, own = packed_row(498)
    positions = np.concatenate([np.arange(500), np.arange(24), np.arange(3)])[None]
    logits = load_model(case_folder("gpt2"))(ids, positions=positions)
    assert_matches_transformers(np.asarray(logits)[0, own], "gpt2")


@pytest.mark.slow
def test_a_custom_model_packs_through_every_kind_of_cache(tmp_path, monkeypatch):
    model, (ids, segments, own) = mixed_model.mixed_model(tmp_path), packed_row(9)
    packed = model(ids % 256, segment_ids=segments)
    np.testing.assert_allclose(packed[:, own], model(IDS % 256), rtol=0, atol=2e-4)
    monkeypatch.setattr(mixed_model.remember, "restarts", False)
    with pytest.raises(ValueError, match="recurrence of layer 3 cannot take segment_ids"):
        model(ids[:, :5], segment_ids=segments[:, :5])


def test_logprobs_in_pieces_follow_the_temperature(case_folder, monkeypatch):
    monkeypatch.setattr(forward, "_LOGITS_AT_ONCE", 1)
    monkeypatch.setattr(forward, "_LEAST_TOKENS_AT_ONCE", 5)
    model = load_model(case_folder("llama"))
    logprobs, entropy = model.token_logprobs(IDS, temperature=0.7, return_entropy=True)
    every = np.asarray(jax.nn.log_softmax(np.asarray(model(IDS))[0, :-1] / 0.7))
    np.testing.assert_allclose(logprobs, every[None, np.arange(23), TOKEN_IDS[1:]], rtol=0, atol=2e-5)
    np.testing.assert_allclose(entropy, -(np.exp(every) * every).sum(-1)[None], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "case", slow_except(["qwen3_moe_mixed"], ["qwen3_moe_mixed", "deepseek_v3", "gemma4_moe"])
)
def test_experts_are_replayed(case, case_folder):
    model = load_model(case_folder(case))
    chosen = np.array(model.chosen_experts(IDS))
    assert chosen.shape == (1, 24, 2, 3)
    assert (chosen[:, :, 0] == -1).all() == (case != "gemma4_moe")  # a dense layer
    assert_matches_transformers(np.asarray(model(IDS, routed_experts=chosen))[0], case)
    forced = np.full_like(chosen, -1)
    forced[0, 10, 1] = np.setdiff1d(np.arange(8), chosen[0, 10, 1])[:3]
    changes = np.abs(np.asarray(model(IDS, routed_experts=forced)) - model(IDS, routed_experts=chosen)).max(
        -1
    )
    assert np.flatnonzero(changes > 1e-4).tolist() == [10]  # it is the last layer


@pytest.mark.slow
def test_a_gradients_memory_is_linear_and_keeps_one_input_for_each_layer(tmp_path):
    def temporaries(layers, length):
        sizes = {"num_hidden_layers": layers, "max_position_embeddings": 2**14, "vocab_size": 2**14}
        folder = write_tiny_checkpoint(tmp_path / f"{layers}", intermediate_size=1024, **sizes)
        return gradient_bytes(open_model(folder, weights=False), length)["temporaries"]

    short, long, deep = temporaries(2, 4096), temporaries(2, 8192), temporaries(4, 8192)
    assert long < min(2 * short, 8192 * 2**14 * 4)  # the latter is the logits
    assert deep - long < 2 * 2 * (8192 * 64 * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment_ids": np.zeros((1, 3), int)}, "segment_ids has the shape"),
        ({"positions": np.ones((1, 24))}, "positions must be integers"),
        ({"positions": np.arange(500, 524)[None]}, "Position 512 is outside"),
        ({"inputs_embeds": np.ones((1, 24, 3))}, r"must be \[batch, length, 64\]"),
        ({"routed_experts": np.zeros((1, 24, 2, 2), int)}, "has no experts"),
        ({"temperature": 0}, "temperature must be one positive"),
        ({"position_ids": IDS}, "takes segment_ids, .* not position_ids"),
    ],
)
def test_bad_options(options, message, case_folder):
    with pytest.raises((ValueError, TypeError), match=message):
        load_model(case_folder("llama")).token_logprobs(IDS, **options)


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        (np.zeros((1, 24, 1, 2), int), "a row for each of 2 layers"),
        (np.zeros((1, 24, 2, 5), int), "5 experts a token, and the model 2"),
        (np.full((1, 24, 2, 2), 8), "names expert 8, but the model has 8"),
    ],
)
def test_another_models_experts_are_refused(experts, message, case_folder):
    with pytest.raises(ValueError, match=message):
        load_model(case_folder("mixtral"))(IDS, routed_experts=experts)


def test_a_packed_sequence_may_not_exceed_the_model(case_folder):
    with pytest.raises(ValueError, match="513 tokens exceed"):
        load_model(case_folder("llama"))(np.ones((1, 600), int), segment_ids=(np.arange(600)[None] > 512) * 1)
