"""What the text's side must know of an engine."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pagejax.runtime.values.options import EngineOptions
from pagejax.runtime.values.pooling import Heads
from pagejax.scheduler import SchedulerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineFacts:
    """It pickles, for the API servers."""

    options: EngineOptions
    scheduler: SchedulerConfig
    tokenizer: str | None  # its folder or hub id
    eos_token_ids: tuple[int, ...]  # the model's own
    generation_config: Mapping[str, Any]
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    num_ranks: int
    heads: Heads
