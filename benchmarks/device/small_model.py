"""Times a decode step of Qwen3-0.6B's shapes at batch 1, which launches and the host bound, not bytes."""

from typing import Any

from benchmarks.device import engine_job, steps
from benchmarks.device.context import Context, check_target

_TARGET_SECONDS = 2e-3


def run(context: Context) -> dict[str, Any]:
    result: dict[str, Any] = dict(context.describe_device())
    with engine_job.model_folder(engine_job.QWEN3_600M, context.toy) as folder:
        for name, fuse in {"fused": True, "unfused": False}.items():
            with engine_job.start(folder, context.toy, fuse_weights=fuse) as llm:
                result[name] = steps.time_decode(llm, 1, 16 if context.toy else 1024)
            print(f"decode step, {name} weights: {result[name]['seconds'] * 1e3:.2f} ms")
    ratio = _TARGET_SECONDS / result["fused"]["seconds"]
    return result | {"targets": [check_target("2 ms / time", ratio, 1)]}
