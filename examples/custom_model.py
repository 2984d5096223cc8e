"""Serve your own Flax NNX model: python examples/custom_model.py

The model here has parallel attention and MLP branches, which no built-in family has. It defines two methods
and gets paged attention, continuous batching, tensor parallelism and a dense training forward.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pagejax import LLM, SamplingParams
from pagejax.models import Attend, CausalLM, ModelShape, register_model

CONFIG = {"architectures": ["ParallelLM"], "layers": 2, "heads": 4, "width": 64, "vocab": 256, "context": 128}


def linear(size_in: int, size_out: int, axes: tuple[str | None, str | None], rngs: nnx.Rngs) -> nnx.Linear:
    """The logical axes say how a weight is sharded. One without them is replicated."""
    return nnx.Linear(size_in, size_out, use_bias=False, kernel_metadata={"logical_axes": axes}, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.q = linear(width, width, (None, "heads"), rngs)
        self.k = linear(width, width, (None, "kv_heads"), rngs)
        self.v = linear(width, width, (None, "kv_heads"), rngs)
        self.out = linear(width, width, ("heads", None), rngs)
        self.up = linear(width, 4 * width, (None, "mlp"), rngs)
        self.down = linear(4 * width, width, ("mlp", None), rngs)


class ParallelLM(CausalLM):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, heads = config["width"], config["heads"]
        self.shape = ModelShape(
            num_layers=config["layers"],
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=width // heads,
            hidden_size=width,
            vocab_size=config["vocab"],
            max_model_len=config["context"],
            activation_width=4 * width,
        )
        self.tokens = nnx.Embed(config["vocab"], width, rngs=rngs)
        self.positions = nnx.Embed(config["context"], width, rngs=rngs)
        self.blocks = nnx.List([Block(width, rngs) for _ in range(config["layers"])])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = linear(width, config["vocab"], (None, "vocab"), rngs)

    def hidden_states(self, token_ids: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        x = self.tokens(token_ids) + self.positions(positions)  # [tokens, width]: all sequences, end to end
        for layer, block in enumerate(self.blocks):
            h = block.norm(x)
            q, k, v = (f(h).reshape(len(x), -1, self.shape.head_dim) for f in (block.q, block.k, block.v))
            x += block.out(attend(layer, q, k, v).reshape(x.shape)) + block.down(jax.nn.gelu(block.up(h)))
        return self.norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.head(hidden).astype(jnp.float32)


def main() -> None:
    register_model("ParallelLM", ParallelLM)
    model = ParallelLM(CONFIG, nnx.Rngs(0))  # untrained; `model(token_ids)` is the forward to train it with
    prompt = [1, 2, 3, 4]

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with LLM(folder, params=model.params, skip_tokenizer_init=True, dtype="float32", num_pages=16) as llm:
            [result] = llm.generate(
                [{"prompt_token_ids": prompt}], SamplingParams(temperature=0, max_tokens=8)
            )

    paged = list(result.outputs[0].token_ids)
    dense = model(np.array([prompt + paged[:-1]]))[0, len(prompt) - 1 :].argmax(axis=-1).tolist()
    print(f"engine: {paged}\ndense:  {dense}")
    if paged != dense:
        raise SystemExit("The engine and the dense forward disagree.")


if __name__ == "__main__":
    main()
