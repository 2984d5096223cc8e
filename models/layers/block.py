"""One layer of the decoder: a mixer of tokens and then an MLP, each added to the residual stream."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pagejax.models.causal_lm import Attend, StepContext
from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.context import Routes
from pagejax.models.dense.lifting import may_change_itself
from pagejax.models.layers.attention import Attention, Mixer
from pagejax.models.layers.dense import MLP, Norm, normed
from pagejax.models.layers.moe import MixtureOfExperts, Routing
from pagejax.models.layers.rope import Rotation
from pagejax.models.sharding import MeshLayout


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse_qkv: bool, fuse_mlp: bool) -> None:
        def norm(is_there: bool) -> Norm | None:
            return Norm(config.hidden_size, config) if is_there else None

        self.attn_norm, self.attn_output_norm = norm(config.input_norms), norm(config.output_norms)
        self.self_attn: Mixer = (options.mixer or Attention)(config, options, fuse_qkv)
        self.mlp_norm, self.mlp_output_norm = norm(config.input_norms), norm(config.output_norms)
        self.mlp = (
            MixtureOfExperts(config, options.experts, fuse_mlp)
            if options.experts
            else MLP(config, fuse_mlp, options.mlp_width)
        )
        self.width = max(config.hidden_size, self.self_attn.width, self.mlp.width)

    def __call__(
        self,
        context: Attend,
        index: int,
        x: jax.Array,  # [tokens, hidden]
        rotation: Rotation | None,
        own_input: jax.Array | None,  # from `LayerEmbeddings`
        layout: MeshLayout,
    ) -> jax.Array:
        halves: Any = _before_mixing, _after_mixing
        before, after = map(inspect.unwrap, halves) if may_change_itself(self) else halves
        mixed = self.self_attn.mix(context, index, before(self, x, rotation, layout))
        is_live = context.is_live if isinstance(context, StepContext) else None
        routes: Routes = getattr(context, "routes", Routes())
        routing = Routing(is_live, None if routes.given is None else routes.given[:, index])
        x, chosen = after(self, x, mixed, own_input, routing, layout)
        if chosen is not None:
            routes.taken[index] = chosen
        return jnp.asarray(x)

    def feed_forward(
        self, x: jax.Array, own_input: jax.Array | None, routing: Routing, layout: MeshLayout
    ) -> tuple[jax.Array, jax.Array | None]:
        """The residual stream at the end of the layer, and any experts that were chosen."""
        mlp, y = self.mlp, normed(self.mlp_norm, x)
        y, chosen = mlp(y, layout, routing) if isinstance(mlp, MixtureOfExperts) else (mlp(y, layout), None)
        return x + normed(self.mlp_output_norm, y), chosen


# The two halves of a layer are jitted so that all like layers share one trace. XLA inlines them.
@functools.partial(jax.jit, static_argnames="layout")
def _before_mixing(block: Block, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
    return block.self_attn.prepare(normed(block.attn_norm, x), rotation, layout)


@functools.partial(jax.jit, static_argnames="layout")
def _after_mixing(
    block: Block,
    x: jax.Array,
    mixed: Any,
    own_input: jax.Array | None,
    routing: Routing,
    layout: MeshLayout,
) -> tuple[jax.Array, jax.Array | None]:
    x += normed(block.attn_output_norm, block.self_attn.finish(mixed, layout))
    return block.feed_forward(x, own_input, routing, layout)
