"""A scheduling policy is a function from a request to its sort key. This one runs the shortest job first.

python examples/custom_policy.py [MODEL]
"""

import sys

from pagejax import LLM, SamplingParams
from pagejax.scheduler import Request


def shortest_job_first(request: Request) -> tuple[int, int]:
    return request.priority, len(request.prompt_token_ids) + request.max_tokens


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = LLM(model, scheduling_policy=shortest_job_first, max_num_seqs=1)
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in (24, 4, 12)]
    outputs = llm.generate(["Count upwards:"] * 3, params)
    outputs.sort(key=lambda output: output.metrics.finished_time or 0)
    print("Lengths, in the order of finishing:", [len(output.outputs[0].token_ids) for output in outputs])


if __name__ == "__main__":
    main(*sys.argv[1:])
