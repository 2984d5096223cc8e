"""A hybrid's decode step at two contexts, on a CPU. Only its attention layer should get slower.

    python -m benchmarks.cpu_hybrid

The layers are Qwen3.5-0.8B's, with random weights, a small vocabulary and next to no MLP.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.cpu_step import median_steps
from benchmarks.cpu_workloads import greedy, random_job, report
from pagejax import LLM
from tests.support.real_configs import QWEN3_5_0_8B, cut

BATCH, SHORT, LONG = 8, 128, 2048
MODELS = {"delta nets": (0, 1, 2), "attention": (3,), "hybrid": (0, 1, 2, 3)}


def decoding(layers: tuple[int, ...], context: int) -> Callable[[], object]:
    """The step of an engine whose requests all decode. They share their prompt, which shortens the start."""
    with tempfile.TemporaryDirectory() as folder:
        config = cut(QWEN3_5_0_8B, layers, intermediate_size=128, vocab_size=9000)
        Path(folder, "config.json").write_text(json.dumps(config))
        sizes = {"max_model_len": 8192, "max_num_seqs": BATCH, "num_pages": 1024}
        engine = LLM(folder, load_format="dummy", dtype="float32", skip_tokenizer_init=True, **sizes).engine
    for index in range(BATCH):
        engine.add_request(str(index), random_job([context], []).prompts[0], greedy(512))
    while len(engine.step()) < BATCH:
        if not engine.has_unfinished_requests():
            raise RuntimeError("The requests never decoded together.")
    return engine.step


def main() -> None:
    steps = {f"{name} {n}": decoding(layers, n) for name, layers in MODELS.items() for n in (SHORT, LONG)}
    seconds = median_steps(steps)
    short, long = ({name: seconds[f"{name} {n}"] for name in MODELS} for n in (SHORT, LONG))
    report("delta nets, long / short", long["delta nets"] / short["delta nets"], at_most=1.15)
    expected = short["hybrid"] + long["attention"] - short["attention"]
    report("hybrid, long / (short + the growth of attention)", long["hybrid"] / expected, at_most=1.15)


if __name__ == "__main__":
    main()
