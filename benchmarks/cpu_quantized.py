"""Quantised weights on a CPU, beside our own float32 and llama.cpp's Q8_0 and Q4_0.

    python -m benchmarks.cpu_quantized --parts stream   # the decode rate of one request
    python -m benchmarks.cpu_quantized --parts batch    # 32 prompts of 128 tokens, 64 new each
    python -m benchmarks.cpu_quantized --model HuggingFaceTB/SmolLM2-360M-Instruct --parts stream

The engines take turns, as in `cpu_peers`. llama.cpp gets the fastest attention and cache that a short trial
finds. It rounds activations to int8, which pagejax never does in float32.
"""

import functools
import itertools
import os

from benchmarks.cpu_peers import Runner, folder_of, race, race_decodes
from benchmarks.cpu_workloads import Job, make_parser, random_job, report, run_pagejax
from pagejax import LLM

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}
_ROOM = {"max_model_len": 512, "num_pages": 1024}  # several engines share the machine's memory


def load_peers(model: str, schemes: list[str], threads: int) -> dict[str, dict[str, Runner]]:
    """For each file type, a runner with each setting."""
    try:
        from benchmarks.cpu_llama import Gguf, LlamaCpp
    except ImportError as error:
        print(f"Skipping llama.cpp: {error}. To include it: pip install gguf llama-cpp-python")
        return {}
    files = {name: Gguf(folder_of(model), name) for scheme, name in PEERS.items() if scheme in schemes}
    return {
        name: {
            f"{name} {cache}{' flash' * flash}": LlamaCpp(file, threads, flash, cache)
            for cache, flash in itertools.product(("float16", "float32"), (False, True))
        }
        for name, file in files.items()
    }


def at_their_best(peers: dict[str, dict[str, Runner]], trial: Job, rounds: int) -> dict[str, Runner]:
    """The settings concern attention alone, so a trial of one file type serves all."""
    if not peers:
        return {}
    print("A trial of llama.cpp's settings")
    seconds = list(race(next(iter(peers.values())), trial, rounds).values())
    return {name: list(settings.values())[seconds.index(min(seconds))] for name, settings in peers.items()}


def compare(seconds: dict[str, float], dtypes: list[str], targets: dict[tuple[str, str], float]) -> None:
    for dtype, ((scheme, other), target) in itertools.product(dtypes, targets.items()):
        if (ours := f"{scheme} in {dtype}") in seconds and other in seconds:
            report(f"{ours} against {other}", seconds[other] / seconds[ours], at_least=target)


def main() -> None:
    parser = make_parser(__doc__, ("stream", "batch"), ("stream", "batch"))
    parser.add_argument("--schemes", nargs="+", choices=("int8", "int4", "fp8"), default=list(PEERS))
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "bfloat16"), default=["float32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of llama.cpp")
    args = parser.parse_args()

    # Quantised weights are fused by default, so the float32 ones get that too.
    llms = {"float32": LLM(args.model, dtype="float32", fuse_weights=True, **_ROOM)}
    for scheme, dtype in itertools.product(args.schemes, args.dtypes):
        llms[f"{scheme} in {dtype}"] = LLM(args.model, dtype=dtype, quantization=scheme, **_ROOM)
    ours: dict[str, Runner] = {name: functools.partial(run_pagejax, llm) for name, llm in llms.items()}
    peers = load_peers(args.model, args.schemes, args.threads)

    if "stream" in args.parts:
        runners = ours | at_their_best(peers, random_job([128], [65]), args.rounds)
        targets = {("int8", "float32"): 2.2, ("int8", "Q8_0"): 1, ("int4", "Q4_0"): 0.9}
        compare(race_decodes(runners, 128, args.rounds, *llms.values()), args.dtypes, targets)
    if "batch" in args.parts:
        runners = ours | at_their_best(peers, random_job([128] * 8, [64] * 8), 1)
        print("32 prompts of 128 tokens, 64 new tokens each")
        seconds = race(runners, random_job([128] * 32, [64] * 32), args.rounds, *llms.values())
        compare(seconds, args.dtypes, {("int8", "float32"): 1, ("int8", "Q8_0"): 1})


if __name__ == "__main__":
    main()
