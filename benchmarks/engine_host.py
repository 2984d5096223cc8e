"""The host's work in one step: schedule, pack, dispatch, commit and detokenise.

    python -m benchmarks.engine_host

The model has Llama-3-8B's 32 layers, so dispatch handles as many arrays, but is very narrow. A figure is the
median CPU time of the engine's thread, which leaves out its waits for the device.
"""

import collections
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.cpu_workloads import make_parser, random_job, report
from pagejax import LLM, SamplingParams
from pagejax.runtime.engine.engine import Engine

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "vocab_size": 9000,
    "max_position_embeddings": 8192,
}
NUM_RUNNING, NUM_STEPS = 256, 64


def median_milliseconds(step: Callable[[], object], between: Callable[[], object] = tuple) -> float:
    times = []
    for _ in range(NUM_STEPS):
        between()
        start = time.thread_time()
        step()
        times.append(time.thread_time() - start)
    return 1e3 * statistics.median(times)


def print_stages(engine: Engine) -> None:
    stages = {
        "schedule": (engine._loop.router, "schedule"),
        "pack": (engine._loop._packer, "pack"),
        "dispatch": (engine.runner, "launch"),
        "record": (engine._loop._ledger, "record_result"),
        "commit": (engine._loop.router, "commit"),
        "detokenise": (engine._outputs, "apply"),
        "build the outputs": (engine._outputs, "report"),
    }
    times = collections.defaultdict(list)

    def timed(stage: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.thread_time()
            result = method(*args)
            times[stage].append(time.thread_time() - start)
            return result

        return call

    for stage, (owner, name) in stages.items():
        setattr(owner, name, timed(stage, getattr(owner, name)))
    median_milliseconds(engine.step)
    for stage in stages:
        print(f"    {stage:<22} {1e3 * statistics.median(times[stage]):5.2f}")


def bare_dispatch(engine: Engine) -> float:
    """What JAX alone needs to launch a program that takes the step's arrays and hands back its state."""
    weights = jax.tree.leaves(engine.params)
    state = [leaf.copy() for leaf in jax.tree.leaves(engine.runner._state)]
    buffer = np.zeros(NUM_RUNNING, np.int32)
    jitted = jax.jit(lambda weights, state, buffer: state, donate_argnums=1, keep_unused=True)
    program = jitted.lower(weights, state, buffer).compile()

    def launch() -> None:
        state[:] = program(weights, state, buffer)

    return median_milliseconds(launch, between=engine.step)  # with the CPU's caches as a step leaves them


def measure(folder: str, tokenizer: str, num_ranks: int) -> None:
    print(f"{num_ranks} x {NUM_RUNNING} running requests, in ms a step")
    sizes = {"max_num_seqs": NUM_RUNNING, "max_num_batched_tokens": NUM_RUNNING, "num_pages": 4096}
    with LLM(folder, load_format="dummy", tokenizer=tokenizer, data_parallel_size=num_ranks, **sizes) as llm:
        engine, count = llm.engine, num_ranks * NUM_RUNNING
        for index, prompt in enumerate(random_job([1] * count, []).prompts):
            engine.add_request(str(index), prompt, SamplingParams(max_tokens=250, ignore_eos=True))
        for _ in range(NUM_STEPS // 2):
            engine.step()
        total = median_milliseconds(engine.step)
        if num_ranks == 1:
            report("all host work", total, at_most=2)
        else:
            print(f"  all host work: {total:.2f}")
        print_stages(engine)
        print(f"  dispatching an empty program with the same arrays: {bare_dispatch(engine):.2f}")
        assert len(engine.step()) == count


def main() -> None:
    args = make_parser(__doc__, ["1", "8"], ["1", "8"]).parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for num_ranks in args.parts:
            measure(folder, args.model, int(num_ranks))


if __name__ == "__main__":
    main()
