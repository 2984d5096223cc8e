"""The sizes that the engine needs, the description of a decoder, and a checked reader of config.json."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# Far above any real model's. A slip in either would exhaust the memory before a weight is compared.
MAX_LAYERS, MAX_HEAD_DIM = 1024, 2**16

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelShape:
    """What the engine must know of a model to size its cache and its batches."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    hidden_size: int
    vocab_size: int
    max_model_len: int
    activation_width: int  # elements in the widest activation of one token, logits aside
    generates: bool = True  # it has a head for the next token
    num_labels: int = 0  # of its `scores`
    num_experts: int = 0  # in a layer that has any


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a module was loaded from. NNX hashes it with the graph, so the JSON is kept as text."""

    folder: Path  # with the tokenizer
    config: str
    generation_config: str
    quantization: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each pair; the rest of a head stays still
    magnitude: float = 1.0  # multiplies the rotated part
    query_growth: tuple[float, int] | None = (
        None  # (b, n): queries are scaled by 1 + b log(1 + position // n)
    )
    short: tuple[int, tuple[float, ...]] | None = None  # LongRoPE: a context, and the frequencies up to it


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    per_token: int
    width: int
    normalize: bool  # the chosen experts' weights sum to 1
    router: Callable[..., Any] | None = None  # builds a `Router` from (config, experts); by default a softmax
    weights: Callable[..., Any] | None = None  # builds other `ExpertWeights` than gated MLPs with no bias
    bias: bool = False  # of the router
    shared_width: int = 0  # of an MLP that every token passes too
    shared_gate: bool = False  # a learned sigmoid weighs that MLP


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerConfig:
    """What may differ from one layer to the next."""

    rope: Rope | None
    scale: float | None = None
    sliding_window: int | None = None
    experts: Experts | None = None
    mixer: Callable[..., Any] | None = None  # builds a `Mixer` from (config, options, fuse); or `Attention`
    block: Callable[..., Any] | None = None  # builds a subclass of `Block`, from the same arguments
    kv_layer: int | None = None  # an earlier layer whose K and V this one reads
    num_kv_heads: int | None = None  # these three stand in for the decoder's own
    head_dim: int | None = None
    mlp_width: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Everything that sets one family apart from another. The defaults are Llama's."""

    layers: tuple[LayerConfig, ...]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    hidden_size: int
    mlp_width: int
    vocab_size: int
    max_model_len: int
    activation: str
    norm_eps: float
    tied_head: bool
    layer_norm: bool = False  # LayerNorm with a bias, rather than RMSNorm
    norm_offset: float = 0.0  # added to a norm's weight
    qk_norm: bool = False
    input_norms: bool = True  # the inputs of attention and MLP are normalised
    output_norms: bool = False  # the outputs of attention and MLP are normalised
    gated_mlp: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    learned_positions: bool = False
    embedding_scale: float | None = None
    layer_input_width: int = 0  # of an embedding that each layer gets for itself
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    generates: bool = True
    num_labels: int = 0  # of a score head


class Fields:
    """Reads fields of config.json by kind, and names the field that is missing or malformed."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def with_defaults(self, **defaults: Any) -> "Fields":
        return Fields({**defaults, **self.values})

    def with_values(self, **values: Any) -> "Fields":
        return Fields({**self.values, **values})

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def invalid(self, name: str, expected: str) -> ValueError:
        found = json.dumps(self.values[name])[:200] if name in self.values else "missing"
        return ValueError(f"In config.json, {name} is {found}, but pagejax needs {expected}.")

    def number(self, name: str) -> float:
        value = self.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-38 < value < 1e38:
            raise self.invalid(name, "a positive number that fits float32")
        return float(value)

    def size(self, name: str, minimum: int = 1, maximum: int = 2**63 - 1) -> int:
        value = self.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or value < minimum:
            raise self.invalid(name, f"a whole number of at least {minimum}")
        if value > maximum:
            raise self.invalid(name, f"at most {maximum}")
        return int(value)

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def optional_size(self, name: str) -> int | None:
        return None if self.get(name) is None else self.size(name)

    def flag(self, name: str) -> bool:
        if self.get(name) not in (None, True, False):
            raise self.invalid(name, "true or false")
        return bool(self.get(name))

    def section(self, name: str) -> dict[str, Any]:
        value = self.get(name) or {}
        if not isinstance(value, dict):
            raise self.invalid(name, "an object")
        return value

    def require(self, name: str, supported: Any) -> None:
        """Refuses a setting that would change the result and that the decoder does not implement."""
        if self.get(name) not in (None, supported):
            raise self.invalid(name, f"{json.dumps(supported)}: nothing else is supported")


def read_json(path: Path) -> dict[str, Any]:
    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        for name, value in pairs:  # such as a rope_scaling added by hand, above the file's own null
            if value is not members[name] and value != members[name]:
                _logger.warning("%s gives %r twice. The last counts, as in transformers.", path, name)
        return members

    try:
        value = json.loads(path.read_bytes(), object_pairs_hook=as_object)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read {path} as JSON: {error}. Repair it or download it again.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not {type(value).__name__}.")
    return value
