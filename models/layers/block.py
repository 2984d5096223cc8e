"""One layer of the decoder: a mixer of tokens and then an MLP, each added to the residual stream."""

import functools
from typing import Any

import jax
from flax import nnx

from pagejax.models.causal_lm import Attend, StepContext
from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.layers.attention import Attention, Mixer
from pagejax.models.layers.dense import MLP, Norm, normed
from pagejax.models.layers.moe import MixtureOfExperts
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
        mixed = self.self_attn.mix(context, index, _before_mixing(self, x, rotation, layout))
        is_live = context.is_live if isinstance(context, StepContext) else None
        return _after_mixing(self, x, mixed, own_input, is_live, layout)

    def feed_forward(
        self, x: jax.Array, own_input: jax.Array | None, is_live: jax.Array | None, layout: MeshLayout
    ) -> jax.Array:
        """The residual stream at the end of the layer."""
        mlp, y = self.mlp, normed(self.mlp_norm, x)
        y = mlp(y, layout, is_live) if isinstance(mlp, MixtureOfExperts) else mlp(y, layout)
        return x + normed(self.mlp_output_norm, y)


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
    is_live: jax.Array | None,
    layout: MeshLayout,
) -> jax.Array:
    x += normed(block.attn_output_norm, block.self_attn.finish(mixed, layout))
    return block.feed_forward(x, own_input, is_live, layout)
