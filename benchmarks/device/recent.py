"""Times decode steps of the recent families' shapes at batch 64, against the time to read what they must."""

import gc
from typing import Any

from benchmarks.device import engine_job, experts
from benchmarks.device.context import Context
from tests.support import real_configs as real

QWEN3_5 = real.QWEN3_5_35B_A3B["text_config"] | {"architectures": ["Qwen3_5MoeForCausalLM"]}
MODELS = {
    # All 40 would leave an H100 too little for the states of the default 256 sequences.
    "Qwen3.5-35B-A3B, 20 of its layers": real.cut(QWEN3_5, range(20)),
    "gpt-oss-20b in MXFP4": real.GPT_OSS_20B,
    "gpt-oss-20b in bfloat16": real.GPT_OSS_20B | {"quantization_config": None},
}


def run(context: Context) -> dict[str, Any]:
    engine_job.take_whole_device()
    result: dict[str, Any] = {**context.describe_device(), "targets": []}
    for name, config in MODELS.items():
        print(name)
        last = config["num_hidden_layers"] - 1
        config, batch = (real.cut(config, (last,)), 2) if context.toy else (config, 64)
        options = {"dtype": "bfloat16", "max_model_len": 512 if context.toy else 8192}
        result[name], targets = experts.against_the_floor(context, config, {batch: 0.75}, **options)
        result["targets"] += [target | {"name": f"{name}, {target['name']}"} for target in targets]
        gc.collect()  # the next one needs the memory
    return result
