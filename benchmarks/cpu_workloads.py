"""What the CPU benchmarks share: the model, random requests, and how a ratio is reported."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pagejax import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Job(NamedTuple):
    """Greedy requests that run to their full length, EOS or not."""

    prompts: list[list[int]]
    new_tokens: list[int]


def random_job(prompt_lens: Sequence[int], new_tokens: Sequence[int]) -> Job:
    rng = np.random.default_rng(0)
    return Job([rng.integers(100, 9000, length).tolist() for length in prompt_lens], list(new_tokens))


def greedy(new_tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)


def run_pagejax(llm: LLM, job: Job) -> list[list[int]]:
    llm.reset_prefix_cache()  # or a repeated job would skip its prefill
    outputs = llm.generate(job.prompts, [greedy(count) for count in job.new_tokens], use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def make_parser(doc: str | None, parts: Sequence[str], default: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parts", nargs="+", choices=parts, default=default)
    return parser


def report(what: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    is_met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}"
    print(f"  {what}: {value:.2f} (target: {target}) {'met' if is_met else 'MISSED'}", flush=True)
