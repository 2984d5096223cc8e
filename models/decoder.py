"""The one decoder behind every built-in family. Its attribute names are the keys of the params tree."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from pagejax.models.causal_lm import Attend, CausalLM
from pagejax.models.config import DecoderConfig, ModelShape
from pagejax.models.context import StepContext
from pagejax.models.dense.context import run_layer
from pagejax.models.layer_cache import LayerCache, SharedKV
from pagejax.models.layers.block import Block
from pagejax.models.layers.dense import Embedding, Norm, soft_capped
from pagejax.models.layers.gemma4 import LayerEmbeddings
from pagejax.models.layers.rope import for_context, rotation_at


class Decoder(CausalLM):
    architecture: str  # transformers' class, which the registry sets

    def __init__(self, config: DecoderConfig, *, fuse_qkv: bool = False, fuse_mlp: bool = False) -> None:
        """A fused decoder is the step's own, and its weights are no params tree: see `step_form`."""
        self.config = config
        table = (config.vocab_size, config.hidden_size)
        self.embed_tokens = Embedding(table, "vocab")
        self.embed_positions = (
            Embedding((config.max_model_len, config.hidden_size), None) if config.learned_positions else None
        )
        self.layer_inputs = LayerEmbeddings(config) if config.layer_input_width else None
        self.layers = nnx.List(
            [(layer.block or Block)(config, layer, fuse_qkv, fuse_mlp) for layer in config.layers]
        )
        self.norm = Norm(config.hidden_size, config)
        self.lm_head = None if config.tied_head else Embedding(table, "vocab")
        self.score = Embedding((config.num_labels, config.hidden_size), None) if config.num_labels else None
        self.shape = ModelShape(
            num_layers=len(config.layers),
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_model_len=config.max_model_len,
            activation_width=max(part.width for part in (*self.layers, self.layer_inputs) if part),
            generates=config.generates,
            num_labels=config.num_labels,
            num_experts=max(layer.experts.count if layer.experts else 0 for layer in config.layers),
        )

    @property
    def layer_caches(self) -> tuple[LayerCache, ...]:
        return tuple(layer.self_attn.cache for layer in self.layers)

    @property
    def num_keeping_layers(self) -> int:
        """Up to the last that keeps anything. No other token depends on what the later ones compute."""
        return 1 + max(i for i, cache in enumerate(self.layer_caches) if not isinstance(cache, SharedKV))

    def with_context(self, length: int) -> Self:
        if (config := for_context(self.config, length)) == self.config:
            return self
        module = nnx.clone(self)
        module.config, module.shape = config, replace(self.shape, max_model_len=config.max_model_len)
        return module

    @property
    def embeds_need_ids(self) -> bool:
        return self.layer_inputs is not None

    def embed(self, token_ids: ArrayLike) -> jax.Array:
        """[..., hidden] for ids of any shape: what `inputs_embeds` stands in for."""
        ids, scale = jnp.asarray(token_ids), self.config.embedding_scale
        x = self.embed_tokens(ids.ravel(), self.layout).reshape(*ids.shape, -1)
        return x if scale is None else x * scale

    def hidden_states(
        self,
        token_ids: jax.Array,
        positions: jax.Array,
        attend: Attend,
        inputs_embeds: jax.Array | None = None,
    ) -> jax.Array:
        config, layout = self.config, self.layout
        x = self.embed(token_ids) if inputs_embeds is None else inputs_embeds.astype(self.norm.weight.dtype)
        if self.embed_positions is not None:
            x += self.embed_positions(positions, layout)
        x = layout.constrain(x, "tokens", None)
        own_inputs = (
            self.layer_inputs(token_ids, x, layout) if self.layer_inputs else [None] * len(self.layers)
        )
        ropes = dict.fromkeys(layer.rope for layer in config.layers)
        rotations = {rope: rotation_at(positions, rope, layout.platform) if rope else None for rope in ropes}
        inputs = [(rotations[layer.rope], own) for layer, own in zip(config.layers, own_inputs, strict=True)]

        def run(indices: range, attend: Attend, x: jax.Array, inputs: Sequence[Any]) -> jax.Array:
            for index, own in zip(indices, inputs, strict=True):
                with jax.named_scope(f"layer_{index}"):
                    x = run_layer(self.layers[index], attend, index, x, *own, layout)
            return x

        if not (isinstance(attend, StepContext) and (last := attend.last_tokens)):
            return self.norm(run(range(len(inputs)), attend, x, inputs))
        split = self.num_keeping_layers
        x = run(range(split), attend, x, inputs[:split])
        x = run(range(split, len(inputs)), last.context, *jax.tree.map(last.take, (x, inputs[split:])))
        return last.put_back(self.norm(x))

    def scores(self, hidden: jax.Array) -> jax.Array:
        if self.score is None:
            return super().scores(hidden)
        flat = self.score.project(hidden.reshape(-1, hidden.shape[-1]), self.layout)
        return flat.reshape(*hidden.shape[:-1], -1)

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        with jax.named_scope("logits"):
            logits = head.project(hidden, self.layout)
            return soft_capped(self.layout.constrain(logits, "tokens", "vocab"), self.config.logit_soft_cap)
