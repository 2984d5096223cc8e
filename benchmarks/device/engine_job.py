"""The models and the requests of the parts that run a whole engine."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from benchmarks.cpu_workloads import Job, random_job
from pagejax import LLM
from tests.compile_check import shapes

Config = dict[str, Any]

_CONTEXT = {"max_position_embeddings": 8192}
LLAMA_8B = shapes.LLAMA_8B | _CONTEXT | {"rope_scaling": None}
QWEN3_30B_A3B = shapes.QWEN3_30B_A3B | _CONTEXT
QWEN3_600M = shapes.QWEN3_8B | _CONTEXT | {
    "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
    "tie_word_embeddings": True,
}  # fmt: skip
_TOY = {
    "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 16,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 9000,
    "max_position_embeddings": 512,
}  # fmt: skip


@contextlib.contextmanager
def model_folder(config: Config, toy: bool) -> Iterator[str]:
    """For random weights. Its tokenizer has a word for each id, so that text costs what it does in use."""
    config = {key: _TOY.get(key, value) for key, value in config.items()} if toy else config
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(config["vocab_size"])}, "w0")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        (Path(folder) / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        tokenizers.Tokenizer(words).save(f"{folder}/tokenizer.json")
        yield folder


def engine_options(toy: bool) -> dict[str, Any]:
    """The binary's defaults on a GPU, with random weights."""
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16} if toy else {}
    return {"load_format": "dummy", "fuse_weights": True, **sizes}


def take_whole_device() -> None:
    """As the binary does. Call it before JAX starts."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")


def start(folder: str, toy: bool, **options: Any) -> LLM:
    return LLM(folder, **engine_options(toy) | options)


def mixed_job(toy: bool) -> Job:
    """256 requests, with prompts of 32 to 1,024 tokens and outputs of 16 to 256."""
    rng, (count, scale) = np.random.default_rng(0), (2, 16) if toy else (256, 1)
    prompt_lens, new_tokens = rng.integers(32, 1025, count) // scale, rng.integers(16, 257, count) // scale
    return random_job(prompt_lens.tolist(), new_tokens.tolist())
