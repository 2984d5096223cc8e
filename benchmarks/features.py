"""Speculation, the host tier, structured output, the 8-bit cache and overlap, on a real model.

python -m benchmarks.features
python -m benchmarks.features --parts int8 --text book.txt    # any long text, for the perplexity
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

import pydantic

from benchmarks.cpu_workloads import greedy, make_parser, random_job, report, run_pagejax
from benchmarks.perplexity import surprisals
from pagejax import LLM, SamplingParams, StructuredOutputsParams

CODE = """def summarise(orders):
    total = 0
    largest = None
    for order in orders:
        if order.status == "cancelled":
            continue
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    average = total / len(orders) if orders else 0
    return {"total": total, "average": average, "largest": largest}
"""
EDIT_PROMPT = f"# Before:\n{CODE}\n# After renaming orders to purchases:\ndef summarise(purchases):\n"


class City(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=20)
    population: int = pydantic.Field(ge=0, le=10**8)
    size: Literal["small", "large"]
    sights: list[str] = pydantic.Field(max_length=2)


def race(contestants: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median seconds. They take turns, and the first round compiles."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(8):
        for name, run in contestants.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def speculation(args: argparse.Namespace) -> None:
    plain = LLM(args.model, num_pages=64)
    drafting = LLM(args.model, params=plain.params, num_pages=64, num_speculative_tokens=7)

    def compare(task: str, prompt: str, params: SamplingParams, target: float) -> None:
        texts = set()

        def run(llm: LLM) -> None:  # the prefix cache keeps the prefill out of the rate
            texts.add(llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].text)

        for llm in (plain, drafting):
            run(llm)
        before = drafting.engine.stats()
        seconds = race({"plain": lambda: run(plain), "drafting": lambda: run(drafting)})
        after = drafting.engine.stats()
        accepted = after.num_accepted_draft_tokens - before.num_accepted_draft_tokens
        label = f"{task} ({accepted} of {after.num_draft_tokens - before.num_draft_tokens} drafts accepted)"
        assert len(texts) == 1, "speculation changed the text"
        report(f"speed-up on {label}", seconds["plain"] / seconds["drafting"], at_least=target)

    compare("copy and edit", EDIT_PROMPT, greedy(96), 1.5)
    compare("new text", "A story:", SamplingParams(max_tokens=96, seed=0, ignore_eos=True), 0.97)


def host_tier(args: argparse.Namespace) -> None:
    """An urgent request takes the whole cache from one of 2,000 tokens, which then resumes."""
    first, second = random_job([2000, 2030], []).prompts
    seconds, outputs = {}, []
    for size in (0, 1):
        with LLM(args.model, num_pages=128, max_num_seqs=1, host_cache_gb=size, overlap_steps=False) as llm:
            engine, times = llm.engine, []
            for _ in range(2):  # the first round compiles
                llm.reset_prefix_cache()
                engine.add_request("victim", first, greedy(8), priority=1)
                while not engine.step():
                    pass
                engine.add_request("urgent", second, greedy(1))
                while not engine.step():
                    pass
                start = time.perf_counter()
                while not (latest := engine.step()):
                    pass
                times.append(time.perf_counter() - start)
                while engine.has_unfinished_requests():
                    latest = engine.step()
            assert latest[0].metrics.num_preemptions == 1
            seconds[size] = times[-1]
            outputs.append(latest[0].outputs[0].token_ids)
    assert outputs[0] == outputs[1], "the host tier changed the output"
    report(f"resuming in {seconds[1]:.2f} s, not {seconds[0]:.2f} s", seconds[0] / seconds[1], at_least=5)


def structured(args: argparse.Namespace) -> None:
    llm = LLM(args.model, num_pages=48, max_num_seqs=16, headroom_pages=0)
    constraint = StructuredOutputsParams(json=City.model_json_schema())
    params = SamplingParams(n=110, seed=0, max_tokens=120, structured_outputs=constraint)
    (output,) = llm.chat([{"role": "user", "content": "Describe a city as JSON."}], params, use_tqdm=False)
    ended = [sample.text for sample in output.outputs if sample.finish_reason == "stop"]
    cities = [City.model_validate_json(text) for text in ended]  # raises on a wrong one
    print(f"  {len(cities)} of the {len(ended)} answers that ended are valid")
    print(f"  preemptions: {output.metrics.num_preemptions}")


def int8(args: argparse.Namespace) -> None:
    if args.text is None:
        print("  skipped: give --text")
        return
    full, forms = LLM(args.model, num_pages=512), ("int8", "fp8")
    llms = {name: LLM(args.model, params=full.params, num_pages=512, kv_cache_dtype=name) for name in forms}
    engines = {"float32": full} | llms
    perplexity = {name: math.exp(surprisals(llm, args.text).mean()) for name, llm in engines.items()}
    job = random_job([128] * 32, [32] * 32)
    for name, llm in llms.items():
        change = 100 * (perplexity[name] / perplexity["float32"] - 1)
        report(f"{name}: % change of perplexity from {perplexity['float32']:.2f}", change, at_most=2)
        seconds = race({"float32": partial(run_pagejax, full, job), name: partial(run_pagejax, llm, job)})
        print(f"  speed against a float32 cache: {seconds['float32'] / seconds[name]:.2f}")


def overlap(args: argparse.Namespace) -> None:
    on = LLM(args.model, num_pages=512)
    off = LLM(args.model, params=on.params, num_pages=512, overlap_steps=False)
    for count in (1, 32):
        job = random_job([1] * count, [32] * count)
        seconds = race(
            {"on": lambda job=job: run_pagejax(on, job), "off": lambda job=job: run_pagejax(off, job)}
        )
        print(f"  speed-up from overlap with {count} running: {seconds['off'] / seconds['on']:.2f}")


def main() -> None:
    parts = {part.__name__: part for part in (speculation, host_tier, structured, int8, overlap)}
    parser = make_parser(__doc__, list(parts), list(parts))
    parser.add_argument("--text", type=Path)
    args = parser.parse_args()
    for name in args.parts:
        print(name, flush=True)
        parts[name](args)


if __name__ == "__main__":
    main()
