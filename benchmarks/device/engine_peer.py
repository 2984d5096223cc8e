"""Runs the engine's mixed job through transformers' `generate`, at the best of a few batch sizes."""

import importlib.util
import tempfile
import time
from typing import Any

from benchmarks.cpu_workloads import Job
from benchmarks.device.context import Context, check_target
from benchmarks.device.engine_job import mixed_job, write_config


def run(context: Context) -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None:
        return {"skipped": "torch is not installed"}
    import torch
    import transformers

    from benchmarks.cpu_transformers import Generate

    if not (context.toy or torch.cuda.is_available()):
        return {"skipped": "torch sees no GPU"}
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu" if context.toy else "cuda"):
        config = transformers.AutoConfig.from_pretrained(write_config(folder, context.toy))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # cuDNN's attention builds a plan for every new length, which would cost more than the step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    job, rates = mixed_job(context.toy), {}
    Generate(model, 2)(Job(job.prompts[:2], [2, 2]))
    for batch_size in (64, 128):
        start = time.perf_counter()
        Generate(model, batch_size)(job)
        rates[batch_size] = sum(job.new_tokens) / (time.perf_counter() - start)
        print(f"transformers, batches of {batch_size}: {rates[batch_size]:.0f} output tokens/s")
    result: dict[str, Any] = {"transformers": transformers.__version__, "tokens_per_second": rates}
    if ours := context.earlier.get("engine", {}).get("mixed_tokens_per_second"):
        result["targets"] = [check_target("mixed job against transformers", ours / max(rates.values()), 3)]
    return result
