"""Runs the Mosaic kernels' tests on the card. A wrong barrier hangs, so this is a part of its own."""

from typing import Any

from benchmarks.device import kernel_tests
from benchmarks.device.context import Context


def run(context: Context) -> dict[str, Any]:
    return kernel_tests.run(context, "mosaic")
