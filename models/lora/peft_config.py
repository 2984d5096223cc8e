"""peft's adapter_config.json: the scale of each module, and the variants of LoRA that we refuse."""

import collections
import json
import logging
import re
from pathlib import Path
from typing import Any

from pagejax.models.config import read_json
from pagejax.models.lora.adapters import Factors, Layers, by_pattern, checked_alpha, checked_rank

CONFIG_FILE = "adapter_config.json"

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias in lora_B",
    "modules_to_save": "whole modules beside the adapter",
    "trainable_token_indices": "trained embeddings",
    "layer_replication": "replicated layers",
    "target_parameters": "adapters on parameters, such as routed experts",
}
# Those that say where the tensors are or how they were trained, which changes no output.
_HARMLESS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("inference_mode", "lora_dropout", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
    *("megatron_config", "megatron_core", "eva_config", "loftq_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
# Every other start takes something out of the base model's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica")

_logger = logging.getLogger(__name__)


class PeftConfig:
    def __init__(self, path: Path) -> None:
        self._path, self._values = path, read_json(path)
        values = self._values
        if values.get("peft_type", "LORA") != "LORA":
            raise self._invalid("peft_type", "pagejax supports only LORA")
        if values.get("bias") not in (None, "none"):
            raise self._invalid("bias", "pagejax does not support trained biases")
        if values.get("init_lora_weights") not in _PLAIN_STARTS:
            raise self._invalid(
                "init_lora_weights",
                "that changes the base model's weights too. peft's save_pretrained converts it to plain LoRA "
                "when given path_initial_model_for_weight_conversion",
            )
        if values.get("use_rslora") not in (None, True, False):
            raise self._invalid("use_rslora", "it must be true or false")
        for name in ("rank_pattern", "alpha_pattern"):
            if not isinstance(values.get(name) or {}, dict):
                raise self._invalid(name, "it must be an object")
        for name in sorted(filter(values.get, values.keys() - _HARMLESS)):
            if name in _UNSUPPORTED or name.startswith("use_") or name.endswith("_config"):
                raise self._invalid(
                    name,
                    f"pagejax does not support {_UNSUPPORTED.get(name, 'that variant of LoRA')}. "
                    "Where peft's merge_and_unload can make a plain model of it, serve that",
                )
            _logger.warning("%s has the unknown field %r, which is not applied.", path, name)

    def factors(self, module: str, a: Any, b: Any) -> Factors:
        """Of a module by transformers' name, from its [in, rank] and [rank, out]. The defaults are peft's."""
        values = self._values
        try:
            rank = checked_rank(by_pattern(values.get("rank_pattern") or {}, module, values.get("r", 8)))
            alpha = by_pattern(values.get("alpha_pattern") or {}, module, values.get("lora_alpha", 8))
            factors = Factors(a, b, checked_alpha(alpha), bool(values.get("use_rslora")))
        except ValueError as error:
            raise ValueError(f"In {self._path}, r, lora_alpha or their patterns are wrong. {error}") from None
        if (factors.rank, len(b)) != (rank, rank):
            raise ValueError(
                f"{self._path} gives {module} the rank {rank}, but its tensors have {factors.rank} and "
                f"{len(b)}. The two files are from different saves."
            )
        return factors

    def _invalid(self, name: str, why: str) -> ValueError:
        return ValueError(f"In {self._path}, {name} is {json.dumps(self._values[name])[:200]}, but {why}.")


def config_of(modules: Layers, *, base_model: str | None, is_transposed: bool) -> dict[str, Any]:
    """Only fields that peft has had since 0.8, so that older releases read it too."""
    use_rslora = all(each.use_rslora for each in modules.values())
    ranks: dict[str, float] = {name: each.rank for name, each in modules.items()}
    alphas = {
        name: each.alpha if each.use_rslora == use_rslora else each.scale * each.rank
        for name, each in modules.items()
    }
    (rank, rank_pattern), (alpha, alpha_pattern) = map(_usual_and_others, (ranks, alphas))
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": alpha,
        "use_rslora": use_rslora,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "target_modules": list(modules),
        "fan_in_fan_out": is_transposed,
        "bias": "none",
        "lora_dropout": 0.0,
        "inference_mode": True,
    }


def _usual_and_others(values: dict[str, float]) -> tuple[float, dict[str, float]]:
    values = {name: int(value) if value % 1 == 0 else value for name, value in values.items()}
    usual = collections.Counter(values.values()).most_common(1)[0][0]
    return usual, {re.escape(name): value for name, value in values.items() if value != usual}
