"""Tunix's own models, sampler and GRPOLearner. `.ci/run` runs these in an environment with the extra."""

import dataclasses
import functools
import importlib
import warnings

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from pagejax.models import add_lora, load_model
from tests.support.compiling import _compile_quickly  # noqa: F401 (a fixture)
from tests.support.tiny import EOS_TOKEN_ID, WINDOW, write_tiny_checkpoint

pytestmark = pytest.mark.slow
tunix = pytest.importorskip("tunix")

import qwix  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402
from tunix.rl.common import compute_per_token_logps  # noqa: E402

from pagejax.runtime.tunix import PagejaxRollout, TunixActor, weights  # noqa: E402

PAD_ID, NUM_BATCHES = 256, 30
ENGINE = {"num_pages": 64, "max_num_seqs": 16, "max_num_batched_tokens": 16}
ROLLOUT = tunix.RolloutConfig(max_prompt_length=8, max_tokens_to_generate=8, temperature=0.8)
SIZES = {
    "num_layers": 2,
    "embed_dim": 64,
    "hidden_dim": 128,
    "num_heads": 8,
    "head_dim": 16,
    "num_kv_heads": 4,
}
LLAMA = SIZES | {"vocab_size": 512, "rope_theta": 1_000_000, "norm_eps": 1e-5}
NO_WINDOW = {"rope_theta": 1e6, "use_sliding_window": False}
GEMMA = SIZES | {"num_embed": 512, "sliding_window_size": WINDOW}
GEMMA3 = {"query_pre_attn_scalar": 16, "rms_norm_eps": 1e-6, "sliding_window_pattern": 6}
GEMMA3_THERE = GEMMA | {"local_base_frequency": 100, "param_dtype": np.float32}
GEMMA2_THERE = GEMMA | {"use_post_attn_norm": True, "use_post_ffw_norm": True}
# Our family and its config.json, then Tunix's and its config.
FAMILIES = {
    "llama": ("llama", {"rope_theta": 1e6}, "llama3", LLAMA),
    "qwen2": ("qwen2", NO_WINDOW, "qwen2", LLAMA),
    "qwen3": ("qwen3", NO_WINDOW, "qwen3", LLAMA),
    "qwen3_moe": (
        *("qwen3_moe", {"rope_theta": 1e6}, "qwen3"),
        LLAMA | {"hidden_dim": 32, "num_experts": 8, "num_experts_per_tok": 3},
    ),
    "gemma2": (
        *("gemma2", {"query_pre_attn_scalar": 16, "rms_norm_eps": 1e-6}, "gemma"),
        GEMMA2_THERE | {"final_logit_softcap": 8.0, "attn_logits_soft_cap": 3.0},
    ),
    "gemma3": ("gemma3_text", GEMMA3, "gemma3", GEMMA3_THERE),
    "gemma3_one_qkv": (
        *("gemma3_text", GEMMA3 | {"num_key_value_heads": 8}, "gemma3"),
        GEMMA3_THERE | {"num_kv_heads": 8},
    ),
}


def mesh_of(devices):
    return jax.sharding.Mesh(np.array(devices).reshape(-1, 1), ("fsdp", "tp"))


def tunix_model(folder, name, **overrides):
    """A tiny checkpoint, as Tunix's own loader reads it."""
    family, config, theirs, fields = FAMILIES[name]
    write_tiny_checkpoint(folder, family, **config | overrides)
    models = importlib.import_module(f"tunix.models.{theirs}.model")
    loader = importlib.import_module(f"tunix.models.{theirs}.params{'_safetensors' * ('gemma' in theirs)}")
    if theirs == "gemma":
        fields = fields | {
            "attention_types": (models.AttentionType.LOCAL_SLIDING, models.AttentionType.GLOBAL)
        }
    mesh = mesh_of(jax.devices()[:1])
    return loader.create_model_from_safe_tensors(
        str(folder), models.ModelConfig(**fields), mesh, dtype=np.float32
    )


def with_qwix(model, rank=4):
    rules = [
        qwix.LoraRule(module_path=".*attn/.*(proj|einsum)", rank=rank, alpha=2.0 * rank),
        qwix.LoraRule(module_path=".*mlp/.*proj", rank=rank // 2, alpha=0.75 * rank),
    ]
    ids = np.ones((1, 4), np.int32)
    inputs = {"positions": ids, "cache": None, "attention_mask": np.ones((1, 4, 4), bool)}

    @nnx.jit
    def adapt(model):
        return qwix.apply_lora_to_model(model, qwix.LoraProvider(rules), ids, **inputs, rngs=nnx.Rngs(0))

    return adapt(model)


def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")


def rollout_of(actor, folder):
    tokenizer, mesh = tunix.TokenizerAdapter(tokenizer_of(folder)), mesh_of(jax.devices()[:1])
    return PagejaxRollout(
        rollout_actor=actor, tokenizer=tokenizer, mesh=mesh, rollout_config=ROLLOUT, model=folder, **ENGINE
    )


def actor_logprobs(actor, prompts, completions):
    arguments = prompts, completions, PAD_ID, EOS_TOKEN_ID
    found = compute_per_token_logps(*nnx.split(actor), *arguments, temperature=ROLLOUT.temperature)
    return np.where(completions != PAD_ID, found, 0)


@pytest.mark.parametrize("name", FAMILIES)
def test_tunixs_weights_are_read_back_exactly(tmp_path, name):
    actor = tunix_model(tmp_path, name)
    found = weights.base_params(actor, nnx.state(actor, nnx.Param))
    jax.tree.map(np.testing.assert_array_equal, found, load_model(tmp_path).params)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_rollouts_follow_a_qwix_adapter(tmp_path, name):
    actor = with_qwix(tunix_model(tmp_path, name))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The actor's logprobs differ")
        rollout = rollout_of(actor, tmp_path)
    random = np.random.RandomState(0)
    trained = jax.tree.map(
        lambda x: x + random.normal(0, 0.1, x.shape).astype(x.dtype), nnx.state(actor, nnx.LoRAParam)
    )
    nnx.update(actor, trained)
    rollout.update_params(trained, (nnx.LoRAParam,))

    config = dataclasses.replace(ROLLOUT, seed=jax.random.key(1), return_logprobs=True)
    output = rollout.generate(["12", "12", "34567"], config)
    assert all(PAD_ID not in tokens for tokens in output.tokens)  # Tunix would leave it out
    prompts = output.left_padded_prompt_tokens
    assert prompts[0].tolist() == [PAD_ID] * 6 + list(b"12")
    again = rollout.generate(["12"], config).tokens[0]
    assert len({tuple(tokens) for tokens in [*output.tokens, again]}) == 4
    completions = np.array([np.pad(t, (0, 8 - len(t)), constant_values=PAD_ID) for t in output.tokens])
    expected = actor_logprobs(actor, prompts, completions)
    for found, row in zip(output.logprobs, expected, strict=True):
        np.testing.assert_allclose(found, row[: len(found)], atol=1e-3)
    completions[1, 5:], expected[1, 5:] = PAD_ID, 0
    np.testing.assert_allclose(rollout.get_per_token_logps(prompts, completions), expected, atol=1e-3)

    ended = rollout.generate(["12"], dataclasses.replace(ROLLOUT, eos_tokens=[65]), logit_bias={65: 100})
    assert (ended.text, ended.tokens[0].tolist(), ended.logprobs) == ([""], [65], None)
    with pytest.warns(UserWarning, match="holds the pad token"):
        rollout.generate(["1<|endoftext|>2"], ROLLOUT)


def test_an_actor_that_is_another_model_is_noticed(tmp_path):
    with pytest.warns(UserWarning, match="The actor's logprobs differ"):
        rollout_of(tunix_model(tmp_path, "llama", rope_theta=10.0), tmp_path)
    with pytest.raises(ValueError, match="no place for the actor's kernel"):
        rollout_of(nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0)), tmp_path)


@pytest.mark.parametrize("kind", ["all weights, on other devices", "qwix", "TunixActor"])
def test_grpo_raises_the_reward(tmp_path, kind):
    actor, rollout_devices = tunix_model(tmp_path, "llama"), jax.devices()[:1]
    if kind == "qwix":
        actor = with_qwix(actor, rank=16)
    elif kind == "TunixActor":
        actor = TunixActor(add_lora(load_model(tmp_path), rank=16, alpha=32))
    else:
        rollout_devices = jax.devices()[-2:]
    rewards = []

    def share_of_letters(prompts, completions, **_):
        shares = [np.mean([c.isascii() and c.isalpha() for c in text or "?"]) for text in completions]
        rewards.append(np.mean(shares))
        return shares

    mesh = mesh_of(jax.devices()[:1])
    config = tunix.ClusterConfig(
        role_to_mesh={
            tunix.Role.ACTOR: mesh,
            tunix.Role.REFERENCE: mesh,
            tunix.Role.ROLLOUT: mesh_of(rollout_devices),
        },
        rollout_engine=functools.partial(PagejaxRollout, model=tmp_path, check_actor=False, **ENGINE),
        rollout_config=ROLLOUT,
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(1e-2), eval_every_n_steps=100, max_steps=2 * NUM_BATCHES
        ),
    )
    cluster = tunix.RLCluster(actor=actor, tokenizer=tokenizer_of(tmp_path), cluster_config=config)
    # Two updates a batch, so that the learner asks the rollout for the old logprobs too.
    grpo = tunix.GRPOConfig(num_generations=8, num_iterations=2, beta=0.0)
    tunix.GRPOLearner(cluster, grpo, share_of_letters).train(
        [{"prompts": np.array(["12", "345"])}] * NUM_BATCHES
    )
    assert len(rewards) == NUM_BATCHES and np.mean(rewards[-3:]) > max(0.9, rewards[0] + 0.15), rewards

    prompts, completions = np.full((2, 1, 8), 65)
    found = cluster.rollout.get_per_token_logps(prompts, completions)
    np.testing.assert_allclose(
        found, actor_logprobs(cluster.actor_trainer.model, prompts, completions), atol=1e-3
    )
