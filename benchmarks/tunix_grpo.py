"""Iterations of Tunix's GRPOLearner on SmolLM2 with LoRA, with Tunix's own sampler and with PagejaxRollout.

python -m benchmarks.tunix_grpo

Both have the same actor, prompts and trainer, and write the same number of tokens: no answer ends early,
which is the best case for Tunix's fixed batch. Its cache and padding are as small as the work allows.
"""

import argparse
import functools
import statistics
import time

import jax
import numpy as np
import optax
import qwix
import tunix
from flax import nnx
from transformers import AutoTokenizer
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors

from benchmarks.cpu_workloads import MODEL, report
from pagejax.models import open_model
from pagejax.runtime.tunix import PagejaxRollout

UNUSED_TOKEN = 16  # <empty_output>, as the only EOS
QUESTION = (
    "A baker makes {} trays of rolls each morning, with twelve rolls on a tray, and sells all but seven. "
    "How many does she sell in a week?"
)


def make_actor(folder: str, mesh: jax.sharding.Mesh) -> nnx.Module:
    shape = open_model(folder).config
    config = llama.ModelConfig(
        num_layers=shape["num_hidden_layers"],
        vocab_size=shape["vocab_size"],
        embed_dim=shape["hidden_size"],
        hidden_dim=shape["intermediate_size"],
        num_heads=shape["num_attention_heads"],
        head_dim=shape["hidden_size"] // shape["num_attention_heads"],
        num_kv_heads=shape["num_key_value_heads"],
        rope_theta=shape["rope_theta"],
        norm_eps=shape["rms_norm_eps"],
        weight_tying=True,
    )
    model = create_model_from_safe_tensors(folder, config, mesh, dtype=np.float32)
    ids, provider = np.ones((1, 1), np.int32), qwix.LoraProvider(module_path=".*_proj", rank=8, alpha=16.0)
    return qwix.apply_lora_to_model(model, provider, ids, ids, None, ids[None] > 0, rngs=nnx.Rngs(0))


def measure(
    actor: nnx.Module, engine: object, folder: str, mesh: jax.sharding.Mesh, flags
) -> dict[str, float]:
    """The medians of all iterations but the first, which compiles."""
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    chats = [
        [{"role": "user", "content": QUESTION.format(2 + n % 8)}]
        for n in range(flags.prompts * flags.iterations)
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompt_length = max(len(tokenizer.encode(prompt)) for prompt in prompts)
    config = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(tunix.Role, mesh),
        rollout_engine=engine,
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=prompt_length,
            max_tokens_to_generate=flags.new_tokens,
            kv_cache_size=prompt_length + flags.new_tokens,
            eos_tokens=[UNUSED_TOKEN],
        ),
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(1e-5), eval_every_n_steps=10**6, max_steps=flags.iterations
        ),
    )
    cluster = tunix.RLCluster(actor=nnx.clone(actor), tokenizer=tokenizer, cluster_config=config)
    generate, starts, rollouts = cluster.generate, [], []

    def mark() -> None:
        jax.block_until_ready(nnx.state(cluster.actor_trainer.model))
        starts.append(time.perf_counter())

    def timed_generate(*args, **keywords):
        mark()
        output = generate(*args, **keywords)
        rollouts.append(time.perf_counter() - starts[-1])
        assert {len(tokens) for tokens in output.tokens} == {flags.new_tokens}
        return output

    def count_digits(prompts, completions, **_):
        return [sum(map(str.isdigit, text)) for text in completions]

    cluster.generate = timed_generate
    learner = tunix.GRPOLearner(
        cluster, tunix.GRPOConfig(num_generations=flags.samples, beta=0.0), count_digits
    )
    learner.train([{"prompts": batch} for batch in np.reshape(prompts, (flags.iterations, -1))])
    mark()
    return {
        "prompt_tokens": prompt_length,
        "rollout_s": statistics.median(rollouts[1:]),
        "iteration_s": statistics.median(np.diff(starts)[1:].tolist()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    for name, default in {"prompts": 2, "samples": 8, "new_tokens": 32, "iterations": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    folder = str(open_model(flags.model).folder)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    actor = make_actor(folder, mesh)
    # Tunix's Llama rotates with this base whatever its config says.
    ours = functools.partial(
        PagejaxRollout, model=folder, check_actor=False, hf_overrides={"rope_theta": 1e6}
    )
    results = {
        name: measure(actor, engine, folder, mesh, flags)
        for name, engine in [("tunix", "vanilla"), ("pagejax", ours)]
    }
    ratios = {key: results["tunix"][key] / results["pagejax"][key] for key in ("rollout_s", "iteration_s")}
    for name, result in results.items():
        print(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in result.items()))
    report("times as fast on the rollouts", ratios["rollout_s"], at_least=3)
    print(f"  times as fast on the whole iteration: {ratios['iteration_s']:.2f}")


if __name__ == "__main__":
    main()
