"""Any pagejax model, called as Tunix's trainers call their own."""

import jax
from flax import nnx

from pagejax.models import CausalLM


class TunixActor(nnx.Module):
    """An actor or a reference for `RLCluster`: `TunixActor(add_lora(load_model(name)))`."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model

    def __call__(
        self,
        input_tokens: jax.Array,  # [batch, length]
        positions: jax.Array,
        cache: None,
        attention_mask: jax.Array | None,  # [batch, length, length], causal; None for packed sequences
        segment_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, None]:
        if cache is not None:
            raise ValueError("Tunix's own sampler cannot run a TunixActor. Use PagejaxRollout.")
        if attention_mask is None:
            return self.model(input_tokens, positions=positions, segment_ids=segment_ids), None
        return self.model(input_tokens, attention_mask[:, -1]), None  # the last token sees all but padding
