"""GRPO with LoRA: SmolLM2 learns to answer a sum with the number alone. A few minutes on two CPU cores.

    python examples/grpo_lora.py [model] [rounds]

The engine and the trainer share one copy of the weights, and only the adapter goes from one to the other.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

from pagejax import LLM, SamplingParams
from pagejax.models import add_lora, load_model, with_lora

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_ROUNDS = int(sys.argv[2]) if len(sys.argv) > 2 else 12
NUM_PROMPTS, SAMPLING = 3, SamplingParams(n=8, max_tokens=10)

base = load_model(NAME)
adapter = nnx.state(add_lora(base, rank=8, alpha=16), nnx.LoRAParam)
optimizer = optax.adam(5e-4)
state = optimizer.init(adapter)
llm = LLM(NAME, params=base.params, enable_lora=True, max_lora_rank=8, num_pages=256)


def reward(text, total):
    """Half for a right answer, and half for saying little."""
    return 0.5 * (text.strip(" .").split()[-1:] == [str(total)]) + 0.5 / max(1, len(text.split()))


@jax.jit
def update(base, adapter, state, tokens, weights):
    """With one update for each batch, GRPO's ratio is 1 and its clipping does nothing."""

    def loss(adapter):
        return -(with_lora(base, adapter).token_logprobs(tokens, remat=False) * weights).sum()

    changes, state = optimizer.update(jax.grad(loss)(adapter), state)
    return optax.apply_updates(adapter, changes), state


random = np.random.default_rng(0)
for number in range(NUM_ROUNDS):
    terms = random.integers(1, 5, (NUM_PROMPTS, 2))
    chats = [
        [{"role": "system", "content": ""}, {"role": "user", "content": f"What is {a} + {b}?"}]
        for a, b in terms
    ]
    outputs = llm.chat(chats, SAMPLING, lora_request=llm.update_lora("policy", adapter), use_tqdm=False)

    rewards = np.array(
        [[reward(s.text, t) for s in out.outputs] for out, t in zip(outputs, terms.sum(1), strict=True)]
    )
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
    print(f"round {number}: reward {rewards.mean():.2f}", terms[0], repr(outputs[0].outputs[0].text))

    start = len(outputs[0].prompt_token_ids)  # the same for all
    tokens = np.zeros((rewards.size, start + SAMPLING.max_tokens), np.int32)
    weights = np.zeros(tokens.shape, np.float32)
    samples = [(out.prompt_token_ids, sample.token_ids) for out in outputs for sample in out.outputs]
    for row, (prompt, answer) in enumerate(samples):
        tokens[row, : start + len(answer)] = prompt + answer
        weights[row, start : start + len(answer)] = advantages.flat[row] / len(answer) / rewards.size
    adapter, state = update(base, adapter, state, tokens, weights[:, 1:])
