"""The host's work in one step: schedule, pack, dispatch, commit and detokenise.

    python -m benchmarks.engine_host

The model has Llama-3-8B's 32 layers, so dispatch handles as many arrays, but is very narrow. The figure is
the CPU time of the engine's thread, which leaves out its waits for the device.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import jax

from benchmarks.cpu_workloads import make_parser, random_job, report
from pagejax import LLM, SamplingParams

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
NUM_RUNNING = 256


def host_milliseconds(folder: str, tokenizer: str, num_ranks: int) -> float:
    sizes = {"max_num_seqs": NUM_RUNNING, "max_num_batched_tokens": NUM_RUNNING, "num_pages": 4096}
    with LLM(folder, load_format="dummy", tokenizer=tokenizer, data_parallel_size=num_ranks, **sizes) as llm:
        engine, count = llm.engine, num_ranks * NUM_RUNNING
        for index, prompt in enumerate(random_job([1] * count, []).prompts):
            engine.add_request(str(index), prompt, SamplingParams(max_tokens=200, ignore_eos=True))
        times = []
        for _ in range(128):
            start = time.thread_time()
            assert len(engine.step()) == count
            times.append(time.thread_time() - start)
    return 1e3 * statistics.median(times[32:])


def main() -> None:
    args = make_parser(__doc__, ["1", "8"], ["1", "8"]).parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        if "1" in args.parts:
            report("ms a step, 256 running", host_milliseconds(folder, args.model, 1), at_most=2)
        if "8" in args.parts:
            print(f"  ms a step, 8 ranks of 256: {host_milliseconds(folder, args.model, 8):.2f}")


if __name__ == "__main__":
    main()
