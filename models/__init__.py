"""Flax NNX decoders, their sharding and their weights.

model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
logits = model(token_ids)  # dense and differentiable; model.params is the tree that the engine takes
"""

from pagejax.models.causal_lm import Attend, CausalLM, Params
from pagejax.models.config import ModelShape
from pagejax.models.context import token_by_token
from pagejax.models.dense.context import run_layer
from pagejax.models.layer_cache import PagedKV, PagedLatent, RecurrentState, SharedKV, StateArray
from pagejax.models.lora.adapters import add_lora, merge_lora, with_lora
from pagejax.models.lora.peft_files import load_lora, save_lora
from pagejax.models.registry import register_model
from pagejax.models.saving import save_checkpoint
from pagejax.models.source import BoundModel, ModelSource, load_model, open_model
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

__all__ = [
    "Attend",
    "BoundModel",
    "CausalLM",
    "ModelShape",
    "ModelSource",
    "PagedKV",
    "PagedLatent",
    "Params",
    "QuantizedWeight",
    "RecurrentState",
    "SharedKV",
    "StateArray",
    "add_lora",
    "load_lora",
    "load_model",
    "merge_lora",
    "open_model",
    "register_model",
    "run_layer",
    "save_checkpoint",
    "save_lora",
    "token_by_token",
    "with_lora",
]
