"""Times the engine on Llama-3-8B's shapes: its steps against the card's limits, and a mixed job."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from benchmarks.cpu_workloads import random_job, run_pagejax
from benchmarks.device import ceilings, engine_job, steps
from benchmarks.device.context import Context, check_target
from benchmarks.device.timing import median_seconds
from benchmarks.device.workloads import random_normal
from pagejax import LLM, SamplingParams
from pagejax.models.step_form import StepForm

_WARM = {"temperature": 0.8}
# Batch, prompt length, sampling, and the target for floor / time.
_DECODES: list[tuple[int, int, dict[str, float], float | None]] = [
    (64, 1024, {}, 0.92),
    (1, 1024, {}, 0.92),
    (64, 1024, _WARM, None),
    (64, 1024, _WARM | {"top_p": 0.9}, None),
    (64, 4096, {}, None),
    (256, 1024, {}, None),
]


def run(context: Context) -> dict[str, Any]:
    engine_job.take_whole_device()
    result: dict[str, Any] = {**context.describe_device(), "decode": [], "targets": []}
    bandwidth = ceilings.measured(context)["bytes_per_second"]
    with engine_job.model_folder(engine_job.LLAMA_8B, context.toy) as folder:
        with engine_job.start(folder, context.toy) as llm:
            if not context.toy:
                llm.engine.warm_up(show_progress=False)
            print(f"Compiled in {llm.engine.compile_seconds:.0f} s")
            result["compile_seconds"] = llm.engine.compile_seconds
            sampled = _sample(llm)
            reads = steps.Reads(folder)
            for batch, length, sampling, target in [(2, 16, _WARM, 0.92)] if context.toy else _DECODES:
                if batch * (length + 256) > llm.engine.num_pages * llm.engine.page_size:
                    print(f"{batch} x {length} tokens do not fit this device")
                    continue
                step = steps.time_decode(llm, batch, length, **sampling)
                floor = reads.of_step(batch, step["context"]) / bandwidth
                label = f"decode step, batch {batch}, context {step['context']}, {sampling or 'greedy'}"
                print(f"{label}: {step['seconds'] * 1e3:.2f} ms, floor {floor * 1e3:.2f} ms")
                result["decode"].append({"floor_seconds": floor, **step})
                if target:
                    result["targets"].append(
                        check_target(f"{label}: floor / time", floor / step["seconds"], target)
                    )
            prefill = result["prefill"] = steps.time_prefill(llm, 16 if context.toy else 2048)
            result["mixed_tokens_per_second"] = _mixed_rate(llm, context.toy)

        # These two need the memory that the engine held.
        prefill["products_seconds"] = _time_products(folder, prefill["tokens"])
        label = f"prefill step of {prefill['tokens']}, {prefill['seconds'] * 1e3:.1f} ms: its products / time"
        result["targets"].append(check_target(label, prefill["products_seconds"] / prefill["seconds"], 0.85))
        result["logprob_error"] = _logprob_error(folder, *sampled)
    return result


def _mixed_rate(llm: LLM, toy: bool) -> float:
    job, seconds = engine_job.mixed_job(toy), []
    for _ in range(3):
        start = time.perf_counter()
        run_pagejax(llm, job)
        seconds.append(time.perf_counter() - start)
    rate = sum(job.new_tokens) / statistics.median(seconds)
    print(f"mixed job: {rate:.0f} output tokens/s")
    return rate


def _time_products(folder: str, num_tokens: int) -> float:
    """All layers' four products in cuBLAS, and nothing between them."""
    form = StepForm(steps.bind(folder), fuse=True)
    layers = form.module(form.abstract).params["layers"]
    sizes = [weight.shape for weight in jax.tree.leaves(layers["0"]) if weight.ndim == 2]
    pairs = [(random_normal(0, (num_tokens, size[1])), random_normal(1, size)) for size in sizes]
    options = {"xla_gpu_enable_triton_gemm": False} if jax.default_backend() == "gpu" else {}
    products = jax.jit(lambda pairs: [x @ weight.T for x, weight in pairs], compiler_options=options)
    return len(layers) * median_seconds(lambda: products(pairs))


def _sample(llm: LLM) -> tuple[np.ndarray, np.ndarray]:
    """Whole sequences, and the logprobs of their sampled ends."""
    params = SamplingParams(max_tokens=24, logprobs=0, ignore_eos=True)
    outputs = llm.generate(random_job([40, 40], []).prompts, params, use_tqdm=False)
    tokens = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    logprobs = [
        [next(iter(each.values())).logprob for each in out.outputs[0].logprobs or ()] for out in outputs
    ]
    return np.array(tokens), np.array(logprobs)


def _logprob_error(folder: str, tokens: np.ndarray, sampled: np.ndarray) -> float:
    """The mean distance of the sampled logprobs from the dense forward's, which only rounding may cause."""
    model, count = steps.bind(folder), sampled.shape[1]
    logprobs = jax.nn.log_softmax(model.module(model.load_params())(tokens)[:, -count - 1 : -1])
    dense = np.take_along_axis(np.asarray(logprobs), tokens[:, -count:, None], -1)[..., 0]
    error = float(np.abs(dense - sampled).mean())
    print(f"Sampled logprobs, which spread by {dense.std():.2f}, are {error:.4f} from the dense forward's")
    if not error < 0.1 * dense.std():
        raise SystemExit("The paged and the dense forward disagree.")
    return error
