"""A custom model with any mix of caches. Its weights are large, so that a wrong cache changes its tokens."""

import json

import jax
import jax.numpy as jnp
from flax import nnx

from pagejax.models import (
    CausalLM,
    ModelShape,
    PagedKV,
    PagedLatent,
    RecurrentState,
    SharedKV,
    StateArray,
    register_model,
    token_by_token,
)

HEADS, WIDTH = 4, 32
CACHES = {
    "full": PagedKV(num_kv_heads=2, head_dim=16),
    "wide": PagedKV(num_kv_heads=1, head_dim=32),
    "narrow": PagedKV(num_kv_heads=1, head_dim=16),
    "window": PagedKV(num_kv_heads=2, head_dim=16, window=6),
    "long_window": PagedKV(num_kv_heads=2, head_dim=16, window=13),
    "latent": PagedLatent(width=24, value_dim=16),
    "state": RecurrentState(
        arrays=(StateArray((HEADS, 8), jnp.float32, ("heads",)), StateArray((HEADS, 8), axes=("heads",)))
    ),
    "huge_state": RecurrentState(arrays=(StateArray((2**22,)),)),  # to be sized, and never run
}
# "shared" reads the layer before it. A latent would keep these from sharing buffers, and has its own tests.
HYBRID = ("narrow", "window", "shared", "state", "narrow", "window")


@token_by_token
def remember(state, x):
    """Never forgets, so that a state of the wrong position or sequence shows."""
    total, last = state
    return (total + x, x), jnp.sin(total) + last


class MixedLM(CausalLM):
    def __init__(self, config, rngs):
        self.kinds = tuple(config["kinds"])
        sizes = {"num_heads": HEADS, "num_kv_heads": 2, "head_dim": 16, "activation_width": 256}
        self.shape = ModelShape(
            num_layers=len(self.kinds), hidden_size=WIDTH, vocab_size=256, max_model_len=128, **sizes
        )
        self.tokens, self.head = nnx.Embed(256, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 256, rngs=rngs)
        self.inputs = nnx.List([nnx.Linear(WIDTH, 8 * 32, rngs=rngs) for _ in self.kinds])
        self.outputs = nnx.List([nnx.Linear(HEADS * 8, WIDTH, rngs=rngs) for _ in self.kinds])

    @property
    def layer_caches(self):
        return tuple(CACHES.get(kind) or SharedKV(layer=index - 1) for index, kind in enumerate(self.kinds))

    def hidden_states(self, token_ids, positions, attend):
        x = 6 * self.tokens(token_ids) + jnp.sin(positions[:, None] * jnp.arange(WIDTH))
        for layer in range(len(self.kinds)):
            heads = self.inputs[layer](jax.nn.standardize(x)).reshape(len(x), 8, 32)
            mixed = self.mix(attend, layer, *jnp.split(heads, [4, 6], axis=1))
            x += 3 * self.outputs[layer](mixed[..., :8].reshape(len(x), -1))
        return x

    def mix(self, attend, layer, q, k, v):
        own = self.layer_caches[layer]
        if isinstance(own, RecurrentState):
            by_head = ("tokens", "heads")
            return attend.recur(layer, remember, q[..., :8], in_axes=[by_head], out_axes=by_head)
        if isinstance(own, PagedLatent):
            return attend(layer, q[..., : own.width], k[:, :1, : own.width], None)
        pages = self.layer_caches[own.layer] if isinstance(own, SharedKV) else own
        k, v = (x[:, : pages.num_kv_heads, : pages.head_dim] if pages is own else None for x in (k, v))
        sinks = jnp.linspace(-1, 2, HEADS) if pages.num_kv_heads == 1 else None
        return attend(layer, q[..., : pages.head_dim], k, v, sliding_window=pages.window, sinks=sinks)

    def logits(self, hidden):
        return self.head(hidden)


def mixed_model(folder, kinds=HYBRID):
    """The model. `folder` gets its config.json, so an engine takes `folder` and the model's params."""
    register_model("MixedLM", MixedLM)
    config = {"architectures": ["MixedLM"], "kinds": list(kinds)}
    (folder / "config.json").write_text(json.dumps(config))
    return MixedLM(config, nnx.Rngs(0))
