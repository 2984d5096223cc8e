"""Times a Llama-3-8B layer's quantised products in each kernel and in XLA, to test the choice among them."""

import functools
import math
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.device.context import Context, check_target
from benchmarks.device.timing import median_seconds
from benchmarks.device.workloads import is_interpreted, random_normal, why_not_measured
from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.matmul.dense import dense_matmul
from pagejax.pallas_kernels.matmul.quantized.api import quantized_matmul
from pagejax.pallas_kernels.matmul.quantized.gpu import choice
from pagejax.pallas_kernels.matmul.quantized.quantize import abstract_weight, quantize
from pagejax.pallas_kernels.matmul.quantized.weight import Weight

_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # in 4 bits, twice an H100's L2
_LAYERS = 8  # in a chain, which hides the host
# On either side of `choice.MANY_ROWS`.
_ROWS = {"int4": (1, 64, 512, 1024, 2048), "fp8": (1, 32, 64), "fp8_blocks": (1, 2048)}


def run(context: Context) -> dict[str, Any]:
    dialects = [name for name in gpu.DIALECTS if not why_not_measured(name)]
    if not dialects:
        return {"not_run": "These kernels are for a GPU."}
    result: dict[str, Any] = {**context.describe_device(), "seconds": {}, "targets": []}
    floats = layer(None, context.toy)
    for scheme, sizes in _ROWS.items():
        weights = layer(scheme, context.toy)
        for rows in sizes[:1] if context.toy else sizes:
            codes = (
                *dialects,
                *["xla"] * (scheme != "fp8_blocks"),
                "auto",
            )  # cuBLAS scales no blocks for XLA
            times = {code: time_layer(weights, rows, code) for code in codes}
            share = min(times.values()) / times["auto"]
            times = result["seconds"][f"{scheme}_{rows}"] = times | {"bfloat16": time_layer(floats, rows)}
            shown = ", ".join(f"{code} {seconds * 1e6:.0f}" for code, seconds in times.items())
            result["targets"].append(
                check_target(f"{scheme}, {rows} rows, {shown} us: best / auto", share, 0.95)
            )
    return result


def layer(scheme: str | None, toy: bool) -> list[Weight]:
    """With no scheme, in bfloat16. "fp8_blocks" is DeepSeek's."""

    @functools.partial(jax.jit, static_argnums=0)
    def weight(shape: tuple[int, int]) -> Weight:
        floats = random_normal(0, shape) / shape[1] ** 0.5
        if scheme == "fp8_blocks":
            rounding = {"activations": "fp8", "activation_group": 128}
            return quantize(floats, abstract_weight(shape, "fp8", (128, 128), jnp.float32, **rounding))
        return quantize(floats, scheme) if scheme else floats

    return [weight(shape) for shape in ([(256, 256)] if toy else _SHAPES)]


def time_layer(weights: list[Weight], rows: int, code: str = "auto") -> float:
    """`code` is a dialect, "xla", or "auto" for what an engine would take."""
    quantized = functools.partial(quantized_matmul, interpret=is_interpreted())

    def chain(x: jax.Array, weights: list[Weight]) -> jax.Array:
        for weight in weights * (1 if is_interpreted() else _LAYERS):
            multiply = dense_matmul if isinstance(weight, jax.Array) else quantized
            x = multiply(x[:, : weight.shape[1]], weight, "gpu")
        return x

    x = random_normal(1, (rows, weights[0].shape[1]))
    limits = dict.fromkeys(choice.MANY_ROWS, 0 if code == "xla" else math.inf) if code != "auto" else {}
    choice.multiply.clear_cache()
    with mock.patch.dict(choice.MANY_ROWS, limits), gpu.attention_backend(code):
        program = jax.jit(chain).lower(x, weights).compile({"xla_gpu_enable_triton_gemm": False})
    choice.multiply.clear_cache()
    return median_seconds(lambda: program(x, weights)) / _LAYERS
