"""How a token chooses its experts. Routers are small, so every device has all of one, never quantised."""

import dataclasses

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

    def __call__(
        self, x: jax.Array, layout: MeshLayout, given: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their shares of its output, both [tokens, per_token].

        Experts that are `given` replace its own choice, and their shares are still its own.
        """
        scores = jax.nn.softmax(self.logits(x, layout))
        shares, chosen = lax.top_k(scores, self.per_token)
        if given is not None:
            chosen = _replayed(chosen, given)
            shares = jnp.take_along_axis(scores, chosen, axis=1)
        return chosen, shares / shares.sum(axis=-1, keepdims=True) if self.normalize else shares

    def logits(self, x: jax.Array, layout: MeshLayout) -> jax.Array:
        logits = linear(x, self.weight[...], layout, jnp.float32)
        return logits if self.bias is None else logits + self.bias[...]


def _replayed(chosen: jax.Array, given: jax.Array) -> jax.Array:
    if given.shape != chosen.shape:
        raise ValueError(
            f"routed_experts has {given.shape[1]} experts a token, and the model {chosen.shape[1]}."
        )
    return jnp.where((given >= 0).all(axis=1, keepdims=True), given, chosen)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Groups:
    count: int
    per_token: int
    scale: float  # of the chosen experts' shares

    def __call__(self, config: DecoderConfig, experts: Experts) -> "GroupedRouter":
        return GroupedRouter(config, experts, self)


class GroupedRouter(Router):
    """DeepSeek's: sigmoid scores, of which only the best groups compete. A bias sways the choice alone."""

    def __init__(self, config: DecoderConfig, experts: Experts, groups: Groups) -> None:
        super().__init__(config, experts)
        self.correction_bias = param((experts.count,), float32=True)  # its entries differ in the third digit
        self.groups = groups

    def __call__(
        self, x: jax.Array, layout: MeshLayout, given: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        scores = jax.nn.sigmoid(self.logits(x, layout))
        ranks, groups = scores + self.correction_bias[...], self.groups
        if groups.per_token < groups.count:
            by_group = ranks.reshape(len(x), groups.count, -1)
            _, best = lax.top_k(lax.top_k(by_group, 2)[0].sum(axis=-1), groups.per_token)
            is_open = (best[:, None] == jnp.arange(groups.count)[:, None]).any(axis=-1, keepdims=True)
            ranks = jnp.where(is_open, by_group, -jnp.inf).reshape(ranks.shape)
        _, chosen = lax.top_k(ranks, self.per_token)
        chosen = chosen if given is None else _replayed(chosen, given)
        shares = jnp.take_along_axis(scores, chosen, axis=1)
        if self.normalize:
            shares /= shares.sum(axis=-1, keepdims=True) + 1e-20
        return chosen, shares * groups.scale
