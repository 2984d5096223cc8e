"""How a token chooses its experts. Routers are small, so every device has all of one, never quantised."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from pagejax.models.config import DecoderConfig, Experts
from pagejax.models.layers.dense import linear, param
from pagejax.models.sharding import MeshLayout


class Router(nnx.Module):
    """The most probable experts under a softmax."""

    def __init__(self, config: DecoderConfig, experts: Experts) -> None:
        self.weight = param((experts.count, config.hidden_size), (None, None))
        self.bias = param((experts.count,)) if experts.bias else None
        self.per_token, self.normalize = experts.per_token, experts.normalize

    def __call__(self, x: jax.Array, layout: MeshLayout) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their shares of its output, both [tokens, per_token]."""
        shares, chosen = lax.top_k(jax.nn.softmax(self.logits(x, layout)), self.per_token)
        return chosen, shares / shares.sum(axis=-1, keepdims=True) if self.normalize else shares

    def logits(self, x: jax.Array, layout: MeshLayout) -> jax.Array:
        logits = linear(x, self.weight[...], layout, jnp.float32)
        return logits if self.bias is None else logits + self.bias[...]
