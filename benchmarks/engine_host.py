"""The host's work in one step: the step loop's, and beside it that of the text.

    python -m benchmarks.engine_host

The model has Llama-3-8B's 32 layers, so dispatch handles as many arrays, but is very narrow. Times are CPU
times of the engine's thread, which leave out its waits for the device. A sample is the mean over a page's
steps, in each of which a sixteenth of the requests fills a page, and a figure is the median sample.

The programs take and return as many arrays as the real ones, and compute nothing. --pause_ms waits between
steps as if for a device, in which time a shared core loses its caches. With --run_model the real programs
run, on the host's own cores, which empties them for certain.
"""

import argparse
import collections
import json
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu_workloads import make_parser, random_job, report
from pagejax import LLM, SamplingParams
from pagejax.runtime.device.forward import StepOutputs
from pagejax.runtime.device.step_buffer import StepInputs
from pagejax.runtime.device.transfer import shardings_of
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
NUM_RUNNING, PAGE_SIZE, NUM_SAMPLES = 256, 16, 5
TARGET_MS = {1: 1.2, 8: 5.0}


class Stopwatch:
    def __init__(self, pause_ms: float) -> None:
        self._pause_ms = pause_ms
        self._seconds: dict[str, list[float]] = collections.defaultdict(list)

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.thread_time()
            result = function(*args)
            self._seconds[stage].append(time.thread_time() - start)
            return result

        return call

    def pause(self) -> None:
        if self._pause_ms:
            time.sleep(self._pause_ms / 1e3)

    def ms(self, stage: str) -> float:
        return 1e3 * statistics.median(np.reshape(self._seconds[stage], (-1, PAGE_SIZE)).mean(1))


def run_steps(engine: Engine, watch: Stopwatch) -> None:
    """The two sides in turn, with a pickle between them as in `pagejax serve`."""

    def loop_side() -> bytes:
        engine._loop.step()
        return pickle.dumps((engine._loop.take_updates(), engine._loop.stats()))

    def text_side(message: bytes) -> int:
        engine._outputs.apply(pickle.loads(message)[0])
        return len(engine._outputs.report())

    for _ in range(NUM_SAMPLES * PAGE_SIZE):
        watch.pause()
        num_outputs = watch.timed("text", text_side)(watch.timed("loop", loop_side)())
        assert num_outputs == engine.num_ranks * NUM_RUNNING, "the engine left its steady state"


def empty_the_programs(engine: Engine) -> None:
    programs, b = engine.runner.programs, engine.runner._blueprint
    target, by_rank = b.target, b.target.by_rank
    (bucket,) = [each for each in b.batch.buckets if each.decode_only and each.num_tokens == NUM_RUNNING]
    column = target.on_each_rank((NUM_RUNNING,))

    def tokens() -> jax.Array:
        return jnp.arange(column.shape[0]) % NUM_RUNNING + 1000

    def forward(_weights: Any, state: Any, _buffer: Any) -> Any:
        return state, StepOutputs(tokens(), tokens(), tokens())

    def draw(_logits: Any, _rows: Any, last_tokens: Any) -> Any:
        return tokens(), last_tokens

    shardings = shardings_of(b.abstract_state), by_rank
    buffer = target.on_each_rank((sum(StepInputs.sizes(bucket)),))
    jitted = jax.jit(forward, donate_argnums=1, keep_unused=True, out_shardings=shardings)
    programs._compiled["forward", bucket] = jitted.lower(
        engine.weights.for_step(), b.abstract_state, buffer
    ).compile()
    jitted = jax.jit(draw, donate_argnums=2, keep_unused=True, out_shardings=(target.readable, by_rank))
    programs._compiled["draw", NUM_RUNNING] = jitted.lower(column, column, column).compile()


def print_stages(engine: Engine, watch: Stopwatch) -> None:
    loop = engine._loop
    stages = {
        "schedule": (loop.router, "schedule"),
        "pack": (loop._packer, "pack"),
        "dispatch": (engine.runner, "launch"),
        "record": (loop._ledger, "record_result"),
        "commit": (loop.router, "commit"),
    }
    for stage, (owner, name) in stages.items():
        setattr(owner, name, watch.timed(stage, getattr(owner, name)))
    run_steps(engine, watch)
    print("    " + ", ".join(f"{stage} {watch.ms(stage):.2f}" for stage in stages))


def print_price_of_arrays(engine: Engine, watch: Stopwatch) -> None:
    """What one array of weights and one of KV would save."""
    weights, state = engine.weights.for_step(), jax.tree.leaves(engine.runner._state)
    empty = jax.jit(lambda _, state: state, donate_argnums=1, keep_unused=True)
    for stage, count in (("all", None), ("two", 1)):
        own, donated = weights[:count], list(map(jnp.copy, state[:count]))
        dispatch = watch.timed(stage, empty.lower(own, donated).compile())
        for _ in range(NUM_SAMPLES * PAGE_SIZE):
            watch.pause()
            donated = jax.block_until_ready(dispatch(own, donated))
    extra = watch.ms("all") - watch.ms("two")
    print(f"    {len(weights) + len(state)} arrays take {extra:.2f} longer to dispatch than two")


def measure(folder: str, num_ranks: int, args: argparse.Namespace) -> None:
    fuse_weights, run_model = args.fuse_weights, args.run_model
    print(f"{num_ranks} x {NUM_RUNNING} running requests, {fuse_weights=}, {run_model=}, in ms a step")
    options = {"max_num_seqs": NUM_RUNNING, "max_num_batched_tokens": NUM_RUNNING, "num_pages": 4096}
    options |= {"page_size": PAGE_SIZE, "data_parallel_size": num_ranks, "fuse_weights": fuse_weights}
    with LLM(folder, load_format="dummy", tokenizer=args.model, **options) as llm:
        engine, count, watch = llm.engine, num_ranks * NUM_RUNNING, Stopwatch(args.pause_ms)
        if not run_model:
            empty_the_programs(engine)
        # Those that wait take over a sixteenth of the slots in each step, so one program runs throughout.
        lengths = [1 + index % PAGE_SIZE for index in range(count)] + [220] * count
        for index, prompt in enumerate(random_job([1] * len(lengths), []).prompts):
            engine.add_request(str(index), prompt, SamplingParams(max_tokens=lengths[index], ignore_eos=True))
        for _ in range(PAGE_SIZE + 2):
            engine.step()
        run_steps(engine, watch)
        report("the step loop", watch.ms("loop"), at_most=TARGET_MS[num_ranks])
        print_stages(engine, Stopwatch(args.pause_ms))
        print_price_of_arrays(engine, watch)
        print(f"  detokenising and building the outputs: {watch.ms('text'):.2f}")


def main() -> None:
    parser = make_parser(__doc__, ["1", "8"], ["1", "8"])
    parser.add_argument("--fuse_weights", action="store_true", help="as the binary does on a GPU")
    parser.add_argument("--run_model", action="store_true")
    parser.add_argument("--pause_ms", type=float, default=0)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for num_ranks in args.parts:
            measure(folder, int(num_ranks), args)


if __name__ == "__main__":
    main()
