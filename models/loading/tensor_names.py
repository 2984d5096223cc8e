"""From the tensors of a Hugging Face checkpoint to the params tree of the decoder."""

import dataclasses
import re
from collections.abc import Callable, Mapping

import numpy as np

from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.loading.stored_tensor import StoredTensor, Tensors

# What transformers' classes, torch.compile and the wrappers of distributed training add to a name.
_WRAPPERS = re.compile(
    r"^((model|language_model|transformer|pretrained_model|module|_orig_mod|_fsdp_wrapped_module)\.)+"
    r"|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
# Rope's tables, and the value head that reinforcement learning leaves behind.
_NEVER_USED = re.compile(r"rotary_emb\w*\.(\w*inv_freq|cos_cached|sin_cached)$|^v_head\.summary\.")
_LAYER = re.compile(r"layers\.(\d+)\.")
_OF_K_OR_V = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")

Fusions = Mapping[str, Mapping[str, int]]
"""For each fused projection, its parts and their widths. That pattern repeats along the output axis, so
{"gate_proj": 1, "up_proj": 1} is interleaved. Like `renames`, the names are whole components."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorNames:
    """How a family's checkpoints differ from the params tree."""

    renames: Mapping[str, str]  # of whole components of a name
    unused: str | None = None  # a pattern of the stored names that the decoder has no use for
    transposed: str | None = None  # a pattern of the decoder's names that are stored the other way round
    fused: Callable[[DecoderConfig], Fusions] = lambda config: {}  # beside or in place of `_usual_fusions`
    experts_in: str = "mlp"  # the part of a layer that has the experts
    mixer_name: Callable[[LayerConfig], str] | None = None  # what self_attn is stored as, if layers differ
    joined: tuple[str, ...] = ()  # ends of the names of transformers' modules that hold several of our layers
    prefix: str = "model."  # of those names

    def is_used(self, stored_name: str) -> bool:
        name = _WRAPPERS.sub("", stored_name)
        return not _NEVER_USED.search(name) and not (self.unused and re.search(self.unused, name))

    def is_transposed(self, stored_name: str) -> bool:
        return bool(self.transposed and re.search(self.transposed, self._renamed(stored_name)[1:-1]))

    def stored_names(self, layer: str, config: DecoderConfig) -> list[str]:
        """What a checkpoint may call this layer of the decoder, or the fused one that holds it."""
        names = [f".{layer}."]
        for fused, parts in self._fusions(config).items():
            names += [names[0].replace(f".{part}.", f".{fused}.") for part in parts]
        for old, new in reversed(list(self.renames.items())):
            names += [name.replace(f".{new}.", f".{old}.") for name in names if f".{new}." in name]
        if self.mixer_name and ".self_attn." in layer and (found := _LAYER.match(layer)):
            names = [name for name in names if f".{self.mixer_name(config.layers[int(found[1])])}." in name]
        return [name[1:-1] for name in dict.fromkeys(names)]

    def stored_name(self, weight: str, config: DecoderConfig) -> str:
        """The module or tensor of transformers that holds this one of the decoder, without `prefix`."""
        names = self.stored_names(weight, config)
        ends = tuple(end + own for end in self.joined for own in ("", ".weight", ".bias"))
        alone = [name for name in names if self._renamed(name) == f".{weight}."]
        return ([name for name in names if name.endswith(ends)] or alone)[-1]

    def layers_in(self, module: str, num_rows: int, config: DecoderConfig) -> dict[str, np.ndarray]:
        """The decoder's layers within a module of transformers, and which of its outputs each has."""
        rows = StoredTensor((num_rows,), "I64", lambda index: np.arange(num_rows)[index])
        parts = _unfused(self._renamed(module), rows, self._fusions(config))
        return {name: part.whole() for name, part in parts.items()}

    def _renamed(self, stored_name: str) -> str:
        """With a dot at each end."""
        dotted = f".{_WRAPPERS.sub('', stored_name)}."
        for old, new in self.renames.items():
            dotted = dotted.replace(f".{old}.", f".{new}.")
        return dotted

    def _fusions(self, config: DecoderConfig) -> Fusions:
        return {**_usual_fusions(config), **self.fused(config)}

    def for_decoder(self, stored: Tensors, config: DecoderConfig) -> Tensors:
        """Views of the stored tensors under the decoder's names. What is not understood keeps its name."""
        tensors: Tensors = {}
        origins: dict[str, str] = {}
        fusions = self._fusions(config)
        for stored_name, tensor in stored.items():
            tensor = tensor.transposed() if self.is_transposed(stored_name) else tensor
            for name, part in _unfused(self._renamed(stored_name), tensor, fusions).items():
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
        return _with_stacked_experts(_without_spares(tensors, config), config, self.experts_in)


def _usual_fusions(config: DecoderConfig) -> Fusions:
    q_width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    width = next((layer.experts.width for layer in config.layers if layer.experts), config.mlp_width)
    return {
        "qkv_proj": {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width},
        "mlp.gate_up_proj": {"mlp.gate_proj": config.mlp_width, "mlp.up_proj": config.mlp_width},
        "experts.gate_up_proj": {"experts.gate_proj": width, "experts.up_proj": width},
    }


def _unfused(dotted: str, tensor: StoredTensor, fusions: Fusions) -> Tensors:
    axis = len(tensor.shape) - 1 if ".experts." in dotted else 0
    for fused, parts in fusions.items():
        period = sum(parts.values())
        if f".{fused}." in dotted and tensor.shape and tensor.shape[axis] % period == 0:
            rows = np.arange(tensor.shape[axis]).reshape(-1, period)
            cut = np.split(rows, np.cumsum(list(parts.values()))[:-1], axis=1)
            names = (dotted.replace(f".{fused}.", f".{part}.")[1:-1] for part in parts)
            return {name: tensor.take(own.ravel(), axis) for name, own in zip(names, cut, strict=True)}
    return {dotted[1:-1]: tensor}


def _without_spares(tensors: Tensors, config: DecoderConfig) -> Tensors:
    def is_spare(name: str) -> bool:
        if not (layer := _LAYER.match(name)):
            return False
        if int(layer[1]) >= len(
            config.layers
        ):  # DeepSeek and GLM store their multi-token head as more layers
            return f"{layer[0]}eh_proj.weight" in tensors
        # Gemma 4 stores K and V for the layers that read another's too.
        return config.layers[int(layer[1])].kv_layer is not None and bool(_OF_K_OR_V.search(name))

    return {name: tensor for name, tensor in tensors.items() if not is_spare(name)}


def _with_stacked_experts(tensors: Tensors, config: DecoderConfig, part: str) -> Tensors:
    for index, layer in enumerate(config.layers):
        prefix = f"layers.{index}.{part}.experts"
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
