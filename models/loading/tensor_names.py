"""From the tensors of a Hugging Face checkpoint to the params tree of the decoder."""

import re

import numpy as np

from pagejax.models.config import DecoderConfig
from pagejax.models.loading.safetensors_files import StoredTensor

Tensors = dict[str, StoredTensor]

_PREFIX = re.compile(r"^(model\.|language_model\.|transformer\.)+")
# Mask buffers, rope tables, and the parts of Gemma 3 that see images.
_LEFTOVER = re.compile(
    r"\.attn\.(masked_)?bias$|rotary_emb\w*\.(\w*inv_freq|cos_cached|sin_cached)$"
    r"|^(vision_tower|multi_modal_projector)\."
)
# Of whole components of a name.
_RENAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "mlp_norm",
    "block_sparse_moe": "mlp",
    "gate": "router",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_GEMMA_RENAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "attn_output_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}
_GPT2_RENAMES = {
    "wte": "embed_tokens",
    "wpe": "embed_positions",
    "h": "layers",
    "ln_f": "norm",
    "ln_1": "attn_norm",
    "ln_2": "mlp_norm",
    "attn.c_attn": "self_attn.qkv_proj",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.c_fc": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}


def decoder_tensors(stored: Tensors, config: DecoderConfig) -> Tensors:
    """Views of the stored tensors under the decoder's names. What is not understood keeps its name."""
    is_gpt2 = config.learned_positions
    renames = _GPT2_RENAMES if is_gpt2 else _GEMMA_RENAMES if config.output_norms else _RENAMES
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        name = _PREFIX.sub("", name)
        if _LEFTOVER.search(name):
            continue
        dotted = f".{name}."
        for old, new in renames.items():
            dotted = dotted.replace(f".{old}.", f".{new}.")
        name = dotted[1:-1]
        # GPT-2 stores [in, out] where the decoder has [out, in], and for experts it is the other way round.
        if (is_gpt2 and "_proj." in name) or ".experts." in name:
            tensor = tensor.transposed()
        tensors |= _unfused(name, tensor)
    if config.tied_head and (head := tensors.pop("lm_head.weight", None)):
        _check_tied(head, tensors.setdefault("embed_tokens.weight", head))
    return _with_stacked_experts(tensors, config)


def _unfused(name: str, tensor: StoredTensor) -> Tensors:
    if ".qkv_proj." in name:
        return {name.replace("qkv", part): tensor.part(i, 3, axis=0) for i, part in enumerate("qkv")}
    if name.endswith(".experts.gate_up_proj") and len(tensor.shape) == 3:
        parts = enumerate(("gate", "up"))
        return {name.replace("gate_up", part): tensor.part(i, 2, axis=2) for i, part in parts}
    return {name: tensor}


def _with_stacked_experts(tensors: Tensors, config: DecoderConfig) -> Tensors:
    for index, layer in enumerate(config.layers):
        prefix = f"layers.{index}.mlp.experts"
        for matrix in ("gate_proj", "up_proj", "down_proj"):
            if layer.experts is None or f"{prefix}.{matrix}" in tensors:
                continue
            names = [f"{prefix}.{expert}.{matrix}.weight" for expert in range(layer.experts.count)]
            for name in names:
                if name not in tensors or tensors[name].shape != tensors[names[0]].shape:
                    raise ValueError(
                        f"In the checkpoint, {name} is missing or unlike the other experts. "
                        "Check that the weights and config.json belong to the same model."
                    )
            tensors[f"{prefix}.{matrix}"] = StoredTensor.stack([tensors.pop(name) for name in names])
    return tensors


def _check_tied(head: StoredTensor, embedding: StoredTensor) -> None:
    corner = tuple(slice(0, min(size, 256)) for size in head.shape)
    if head.shape != embedding.shape or not np.array_equal(head.read(corner), embedding.read(corner)):
        raise ValueError(
            "config.json ties the head to the embedding, but the checkpoint has an lm_head.weight that "
            "differs from it. Set tie_word_embeddings to false to use that head."
        )
