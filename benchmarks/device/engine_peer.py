"""Runs the engine's mixed job through transformers: its continuous batching, and `generate` in batches."""

import importlib.util
import time
from collections.abc import Callable
from typing import Any

from benchmarks.cpu_workloads import Job
from benchmarks.device import engine_job
from benchmarks.device.context import Context, check_target


def run(context: Context) -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None:
        return {"skipped": "torch is not installed"}
    import torch
    import transformers

    from benchmarks.cpu_transformers import CPU_BATCHING, ContinuousBatching, Generate

    if not (context.toy or torch.cuda.is_available()):
        return {"skipped": "torch sees no GPU"}
    attention = "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "sdpa"
    with engine_job.model_folder(engine_job.LLAMA_8B, context.toy) as folder:
        config = transformers.AutoConfig.from_pretrained(folder, attn_implementation=attention)
    with torch.device("cpu" if context.toy else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # cuDNN's attention builds a plan for every new length, which would cost more than the step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    peers: dict[str, Callable[[Job], Any]] = {f"batches of {n}": Generate(model, n) for n in (64, 128)}
    for num_tokens in (512, 2048):
        settings = CPU_BATCHING if context.toy else {"max_batch_tokens": num_tokens}
        peers[f"continuous batching, steps of {num_tokens}"] = ContinuousBatching(model, settings)
    job, rates = engine_job.mixed_job(context.toy), {}
    for name, peer in peers.items():
        peer(Job(job.prompts[:2], [2, 2]))
        start = time.perf_counter()
        peer(job)
        rates[name] = sum(job.new_tokens) / (time.perf_counter() - start)
        print(f"transformers with {attention}, {name}: {rates[name]:.0f} output tokens/s")
    result = {"transformers": transformers.__version__, "attention": attention, "tokens_per_second": rates}
    if ours := context.earlier.get("engine", {}).get("mixed_tokens_per_second"):
        ratio = ours / max(rates.values())
        result["targets"] = [check_target("mixed job against transformers at its best", ratio, 4)]
    return result
