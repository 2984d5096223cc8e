"""Times the engine on Llama-3-8B's shapes: decode steps against the bandwidth floor, and a mixed job."""

import os
import statistics
import tempfile
import time
from typing import Any

import jax
import numpy as np

from benchmarks.cpu_workloads import random_job, run_pagejax
from benchmarks.device import ceilings
from benchmarks.device.context import Context, check_target
from benchmarks.device.engine_job import mixed_job, write_config
from benchmarks.device.timing import kernel_seconds
from pagejax import LLM, SamplingParams
from pagejax.models import open_model

_SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.8},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
}


def run(context: Context) -> dict[str, Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # as the binary does
    result: dict[str, Any] = dict(context.describe_device())
    bandwidth = ceilings.measured(context)["bytes_per_second"]
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16} if context.toy else {}
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(write_config(folder, context.toy), load_format="dummy", skip_tokenizer_init=True, **sizes)
        shape = open_model(folder, "dummy").shape
        if not context.toy:
            llm.engine.warm_up(show_progress=False)
        print(f"Compiled in {llm.engine.compile_seconds:.0f} s")
        result |= {
            "compile_seconds": llm.engine.compile_seconds,
            "logprob_error": _logprob_error(llm, folder),
        }

    # A step reads every weight but the embedding table, and every key and value.
    weights = {name: part for name, part in llm.params.items() if name != "embed_tokens"}
    leaves = jax.tree.leaves(weights)
    weight_bytes = sum(leaf.nbytes for leaf in leaves)
    token_bytes = 2 * shape.num_layers * shape.num_kv_heads * shape.head_dim * leaves[0].dtype.itemsize
    cases = [(64, 1024, name) for name in _SAMPLING] + [(1, 1024, "greedy"), (64, 4096, "greedy")]
    result["decode"], result["targets"] = [], []
    for batch, length, sampling in [(2, 16, "top_p")] if context.toy else [*cases, (256, 1024, "greedy")]:
        if batch * (length + 256) > llm.engine.num_pages * llm.engine.page_size:
            print(f"{batch} x {length} tokens do not fit this device")
            continue
        step = _time_decode(llm, batch, length, _SAMPLING[sampling])
        floor = (weight_bytes + batch * step["context"] * token_bytes) / bandwidth
        label = f"decode step, batch {batch}, context {step['context']}, {sampling}"
        print(f"{label}: {step['seconds'] * 1e3:.2f} ms, floor {floor * 1e3:.2f} ms")
        result["decode"].append({"batch": batch, "sampling": sampling, "floor_seconds": floor, **step})
        if (batch, sampling) == (64, "greedy"):
            result["targets"].append(check_target(f"{label}: floor / time", floor / step["seconds"], 0.75))

    job, seconds = mixed_job(context.toy), []
    for _ in range(3):
        start = time.perf_counter()
        run_pagejax(llm, job)
        seconds.append(time.perf_counter() - start)
    result["mixed_tokens_per_second"] = sum(job.new_tokens) / statistics.median(seconds)
    print(f"mixed job: {result['mixed_tokens_per_second']:.0f} output tokens/s")
    return result


def _logprob_error(llm: LLM, folder: str) -> float:
    """The mean distance of the sampled logprobs from the dense forward's, which only rounding may cause."""
    prompts, params = (
        random_job([40, 40], []).prompts,
        SamplingParams(max_tokens=24, logprobs=0, ignore_eos=True),
    )
    outputs = llm.generate(prompts, params, use_tqdm=False)
    tokens = np.array([output.prompt_token_ids + output.outputs[0].token_ids for output in outputs])
    sampled = [
        [next(iter(each.values())).logprob for each in out.outputs[0].logprobs or ()] for out in outputs
    ]
    head = llm.params["lm_head"]["weight"]
    logits = open_model(folder, "dummy").bind(head.sharding.mesh, head.dtype).module(llm.params)(tokens)
    dense = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits[:, 39:-1])), tokens[:, 40:, None], -1)[
        ..., 0
    ]
    error = float(np.abs(dense - sampled).mean())
    print(f"Sampled logprobs, which spread by {dense.std():.2f}, are {error:.4f} from the dense forward's")
    if not error < 0.1 * dense.std():
        raise SystemExit("The paged and the dense forward disagree.")
    return error


def _time_decode(llm: LLM, batch: int, length: int, sampling: dict[str, Any]) -> dict[str, Any]:
    """The wall time of `engine.step()`, host included, once all requests decode."""
    engine, num_steps = llm.engine, 40
    params = SamplingParams(max_tokens=256, ignore_eos=True, **sampling)
    for index, prompt in enumerate(random_job([length] * batch, []).prompts):
        engine.add_request(str(index), prompt, params)
    while len(engine.step()) < batch:
        pass
    times, contexts = [], []
    for _ in range(num_steps):
        start = time.perf_counter()
        outputs = engine.step()
        times.append(time.perf_counter() - start)
        contexts.append(length + statistics.mean(len(output.outputs[0].token_ids) for output in outputs))
    assert len(outputs) == batch
    profile = kernel_seconds(lambda: [len(engine.step()) for _ in range(10)])
    slowest = sorted(profile.items(), key=lambda item: -item[1])[:16]
    for index in range(batch):
        engine.abort_request(str(index))
    return {
        "context": round(statistics.median(contexts)),
        "seconds": statistics.median(times),
        "busy_seconds": sum(profile.values()) / 10,
        "kernel_seconds": {name[:80]: seconds / 10 for name, seconds in slowest},
    }
