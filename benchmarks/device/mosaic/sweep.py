"""Searches for the Mosaic kernels' best tilings, and can store them in their table."""

from typing import Any

from benchmarks.device import sweep
from benchmarks.device.context import Context
from benchmarks.device.workloads import why_not_measured


def run(context: Context) -> dict[str, Any]:
    reason = why_not_measured("mosaic")
    return {"not_run": reason} if reason else sweep.run(context, "mosaic")
