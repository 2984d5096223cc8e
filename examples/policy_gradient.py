"""Reinforcement learning in one process: train in float32, sharded, and sample in bfloat16 on the same mesh.

    python examples/policy_gradient.py

A small random model learns to say only even tokens. Each round samples, scores, takes a step of REINFORCE
with the group's mean as its baseline, and hands the new weights to the engine without leaving the devices.
"""

import functools
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pagejax import LLM, SamplingParams
from pagejax.models import Params, load_model, open_model

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 32,
    "max_position_embeddings": 32,
}
PROMPTS = np.array([[1, 2], [3, 4], [5, 6], [7, 8]])
SAMPLING = SamplingParams(n=8, max_tokens=8, ignore_eos=True)
NUM_ROUNDS = 25


def train(folder: str) -> None:
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"))
    model = load_model(
        open_model(folder, load_format="dummy"), sharding=NamedSharding(mesh, P(("fsdp", "tp")))
    )
    optimizer = optax.adam(1e-2)
    params, state = model.params, optimizer.init(model.params)
    llm = LLM(folder, params=params, mesh=mesh, dtype="bfloat16", skip_tokenizer_init=True, max_num_seqs=16)

    def loss(params: Params, tokens: jax.Array, advantages: jax.Array) -> jax.Array:
        logits = model.with_params(params)(tokens[:, :-1])
        surprise = optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, 1:], logits.shape[-1]))
        return jnp.mean(surprise[:, PROMPTS.shape[1] - 1 :].sum(-1) * advantages)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(
        params: Params, state: optax.OptState, tokens: jax.Array, advantages: jax.Array
    ) -> tuple[Params, optax.OptState]:
        changes, state = optimizer.update(jax.grad(loss)(params, tokens, advantages), state)
        return optax.apply_updates(params, changes), state

    for round_number in range(NUM_ROUNDS):
        outputs = llm.generate(PROMPTS, SAMPLING, use_tqdm=False)
        tokens = np.array(
            [[out.prompt_token_ids + sample.token_ids for sample in out.outputs] for out in outputs]
        )
        rewards = (tokens[..., PROMPTS.shape[1] :] % 2 == 0).mean(-1)  # [prompts, samples]
        advantages = rewards - rewards.mean(-1, keepdims=True)
        print(f"round {round_number}: reward {rewards.mean():.2f}")

        llm.sleep()  # lends the KV cache's memory to the training step
        with jax.set_mesh(mesh):
            batch = jax.device_put((tokens.reshape(-1, tokens.shape[-1]), advantages.ravel()), P("fsdp"))
            params, state = update(params, state, *batch)
        llm.update_params(params)
        llm.wake_up()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "config.json").write_text(json.dumps(CONFIG))
        train(temporary)
