"""Answers a batch of prompts, greedily and with sampling.

python examples/batch_generation.py [MODEL]
"""

import sys

from pagejax import LLM, SamplingParams


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = LLM(model, max_num_seqs=4)
    for output in llm.generate(
        ["The capital of France is", "def fibonacci(n):"], SamplingParams(temperature=0)
    ):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")

    messages = [{"role": "user", "content": "Name a colour."}]
    (output,) = llm.chat(messages, SamplingParams(n=2, temperature=0.8, top_p=0.95, seed=0, logprobs=0))
    for sample in output.outputs:
        print(f"logprob {sample.cumulative_logprob:.1f}: {sample.text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
