"""An urgent request evicts background work on the rank that it is pinned to.

python examples/priorities_and_pins.py [MODEL]
"""

import sys

import jax

from pagejax import LLM, SamplingParams


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    jax.config.update("jax_num_cpu_devices", 2)  # one device for each rank, if this is a CPU
    engine = LLM(model, data_parallel_size=2, max_num_seqs=1).engine
    for name in ("background A", "background B"):
        engine.add_request(
            name, "Once upon a time", SamplingParams(max_tokens=24, ignore_eos=True), priority=10
        )
    for _ in range(4):
        engine.step()

    engine.add_request(
        "urgent", "2 + 2 =", SamplingParams(max_tokens=4), priority=0, dp_rank=1, dp_relax=False
    )
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.finished:
                metrics = output.metrics
                print(
                    f"{output.request_id} ended on rank {metrics.dp_rank}, evicted: {metrics.num_preemptions}"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
