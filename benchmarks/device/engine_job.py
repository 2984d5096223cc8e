"""The model and the requests that the engine and its peer both run."""

import json
from pathlib import Path

import numpy as np

from benchmarks.cpu_workloads import Job, random_job


def write_config(folder: str, toy: bool) -> str:
    """Llama-3-8B's config.json, for random weights."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": 1 if toy else 32,
        "hidden_size": 64 if toy else 4096,
        "intermediate_size": 64 if toy else 14336,
        "num_attention_heads": 4 if toy else 32,
        "num_key_value_heads": 1 if toy else 8,
        "vocab_size": 9000 if toy else 128256,
        "max_position_embeddings": 512 if toy else 8192,
        "rope_theta": 5e5,
        "tie_word_embeddings": False,
    }
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return folder


def mixed_job(toy: bool) -> Job:
    """256 requests, with prompts of 32 to 1,024 tokens and outputs of 16 to 256."""
    rng, (count, scale) = np.random.default_rng(0), (2, 16) if toy else (256, 1)
    prompt_lens, new_tokens = rng.integers(32, 1025, count) // scale, rng.integers(16, 257, count) // scale
    return random_job(prompt_lens.tolist(), new_tokens.tolist())
