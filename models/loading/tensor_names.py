"""From the tensors of a Hugging Face checkpoint to the params tree of the decoder."""

import dataclasses
import re
from collections.abc import Mapping

from pagejax.models.config import DecoderConfig
from pagejax.models.loading.stored_tensor import StoredTensor, Tensors

# What transformers' classes, torch.compile and the wrappers of distributed training add to a name.
_WRAPPERS = re.compile(
    r"^((model|language_model|transformer|pretrained_model|module|_orig_mod|_fsdp_wrapped_module)\.)+"
    r"|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
# Rope's tables, and the value head that reinforcement learning leaves behind.
_NEVER_USED = re.compile(r"rotary_emb\w*\.(\w*inv_freq|cos_cached|sin_cached)$|^v_head\.summary\.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorNames:
    """How a family's checkpoints differ from the params tree."""

    renames: Mapping[str, str]  # of whole components of a name
    unused: str | None = None  # a pattern of the stored names that the decoder has no use for
    transposed: str | None = None  # a pattern of the decoder's names that are stored the other way round

    def is_used(self, stored_name: str) -> bool:
        name = _WRAPPERS.sub("", stored_name)
        return not _NEVER_USED.search(name) and not (self.unused and re.search(self.unused, name))

    def for_decoder(self, stored: Tensors, config: DecoderConfig) -> Tensors:
        """Views of the stored tensors under the decoder's names. What is not understood keeps its name."""
        tensors: Tensors = {}
        origins: dict[str, str] = {}
        for stored_name, tensor in stored.items():
            dotted = f".{_WRAPPERS.sub('', stored_name)}."
            for old, new in self.renames.items():
                dotted = dotted.replace(f".{old}.", f".{new}.")
            if self.transposed and re.search(self.transposed, dotted[1:-1]):
                tensor = tensor.transposed()
            for name, part in _unfused(dotted[1:-1], tensor).items():
                if name in tensors and not part.equals(tensors[name]):
                    raise ValueError(
                        f"In the checkpoint, {origins[name]} and {stored_name} give different values for "
                        "the same weight. Save the model again."
                    )
                tensors[name], origins[name] = part, stored_name
        if config.tied_head and (head := tensors.pop("lm_head.weight", None)):
            embedding = tensors.setdefault("embed_tokens.weight", head)
            if embedding is not head and not head.equals(embedding):
                raise ValueError(
                    "config.json ties the head to the embedding, but the checkpoint has an lm_head.weight "
                    "that differs from it. Set tie_word_embeddings to false to use that head."
                )
        return _with_stacked_experts(tensors, config)


def _unfused(name: str, tensor: StoredTensor) -> Tensors:
    if ".qkv_proj." in name and tensor.shape and tensor.shape[0] % 3 == 0:
        return {name.replace("qkv", part): tensor.part(i, 3, axis=0) for i, part in enumerate("qkv")}
    if name.endswith(".experts.gate_up_proj") and len(tensor.shape) == 3 and tensor.shape[2] % 2 == 0:
        parts = enumerate(("gate", "up"))
        return {name.replace("gate_up", part): tensor.part(i, 2, axis=2) for i, part in parts}
    return {name: tensor}


def _with_stacked_experts(tensors: Tensors, config: DecoderConfig) -> Tensors:
    for index, layer in enumerate(config.layers):
        prefix = f"layers.{index}.mlp.experts"
        for matrix in ("gate_proj", "up_proj", "down_proj"):
            if layer.experts is None or f"{prefix}.{matrix}" in tensors:
                continue
            names = []
            for expert in range(layer.experts.count):
                names.append(name := f"{prefix}.{expert}.{matrix}.weight")
                if name not in tensors or tensors[name].shape != tensors[names[0]].shape:
                    raise ValueError(
                        f"In the checkpoint, {name} is missing or unlike the other experts. "
                        "Check that the weights and config.json belong to the same model."
                    )
            tensors[f"{prefix}.{matrix}"] = StoredTensor.stack([tensors.pop(name) for name in names])
    return tensors
