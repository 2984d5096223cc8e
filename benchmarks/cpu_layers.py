"""Each recent kind of layer beside transformers' `generate`, on a CPU, in float32. Needs `torch`.

    python -m benchmarks.cpu_layers --parts latent

A part is a layer or a few of a published model, at their real sizes, with random weights and a small
vocabulary. Both engines read the same files, and their tokens are compared. The largest needs 8 GB of memory.
"""

import argparse
import functools
import gc
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.cpu_peers import race, report_speed
from benchmarks.cpu_transformers import Generate, load
from benchmarks.cpu_workloads import random_job, run_pagejax
from pagejax import LLM
from tests.support import real_configs as real

_SMALL = {"vocab_size": 9000, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}

PARTS = {
    # The first two have next to no MLP, so that their mixers are what counts.
    "delta_net": real.cut(real.QWEN3_5_0_8B, (0, 1, 2, 3), intermediate_size=128, **_SMALL),
    "latent": real.cut(real.DEEPSEEK_V3, (0,), intermediate_size=128, **_SMALL),
    "gpt_oss": real.cut(real.GPT_OSS_20B, (1,), **_SMALL),
    "gemma4_shared": real.cut(real.GEMMA4_E2B, (0, 4, 33, 34), vocab_size_per_layer_input=9000, **_SMALL),
    "gemma4_experts": real.cut(real.GEMMA4_26B_A4B, (5,), **_SMALL),
}
JOBS = {
    "Prefill: one prompt of 512 tokens": random_job([512], [1]),
    "Decode: 8 prompts of 2 tokens, 8 new tokens each": random_job([2] * 8, [8] * 8),
}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    fields = config.get("text_config", config)
    fields = {name: fields[name] for name in fields.keys() - {"auto_map", "quantization_config"}}
    torch.manual_seed(0)
    described = transformers.AutoConfig.for_model(**fields)
    transformers.AutoModelForCausalLM.from_config(described, dtype=torch.float32).save_pretrained(folder)


def run_part(name: str, folder: Path, rounds: int, threads: int) -> None:
    if not folder.exists():
        write_checkpoint(folder, PARTS[name])
    with LLM(folder, dtype="float32", max_model_len=1024, max_num_seqs=8, skip_tokenizer_init=True) as llm:
        peer = Generate(load(folder, threads), 8)
        runners = {"pagejax": functools.partial(run_pagejax, llm), "generate": peer}
        for title, job in JOBS.items():
            print(f"{name}: {title}")
            report_speed(race(runners, job, rounds, llm), "generate", 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of transformers")
    parser.add_argument("--checkpoints", help="a folder that keeps them for the next run")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            run_part(name, Path(args.checkpoints or scratch, name), args.rounds, args.threads)
        gc.collect()


if __name__ == "__main__":
    main()
