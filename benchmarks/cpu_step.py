"""A decode step on a CPU: against its own matrix products, and with a larger pool or `max_model_len`.

    python -m benchmarks.cpu_step --parts products sizes

Steps are timed through the engine at contexts of 128 to 192, and then for one request. All cases take
turns, so that a noisy machine slows them alike, and a figure is the median step.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu_workloads import greedy, make_parser, random_job, report
from pagejax import LLM
from pagejax.pallas_kernels.attention.xla.backend import CPU_COMPILER_OPTIONS
from pagejax.pallas_kernels.cpu import calls
from pagejax.pallas_kernels.cpu.build import is_enabled

BATCH, PROMPT_LEN = 32, 128
NUM_TURNS, STEPS_PER_TURN = 8, 7
SIZES = {"base": (512, 1024), "8x pool": (4096, 1024), "8x max_model_len": (512, 8192)}  # pages, tokens

# How a product is written, and whether its weight and its activations are stored transposed.
XLA_LAYOUTS = {"oi,it->ot": (False, True), "ti,oi->to": (False, False), "ti,io->to": (True, False)}
OWN_KERNEL = "own kernel"


def products_alone(params: Any, layout: str) -> Callable[[], object]:
    """The step's products in their order, each fed by the one before, with nothing else between them."""

    def products(layers: list[list[jax.Array]], head: jax.Array, x: jax.Array) -> list[jax.Array]:
        unused = []
        for q, k, v, o, gate, up, down in layers:
            attended = times(times(x, q), o)
            unused += [times(x, k), times(x, v), times(attended, gate)]
            x = times(times(attended, up), down)
        return [times(x, head), *unused]

    def times(x: jax.Array, weight: jax.Array) -> jax.Array:
        if layout == OWN_KERNEL:
            return calls.linear(x, weight)
        return jnp.einsum(layout, weight, x) if layout.startswith("oi") else jnp.einsum(layout, x, weight)

    transpose_weights, transpose_x = XLA_LAYOUTS.get(layout, (False, False))
    layers = [
        [layer["self_attn"][f"{name}_proj"]["weight"] for name in "qkvo"]
        + [layer["mlp"][f"{name}_proj"]["weight"] for name in ("gate", "up", "down")]
        for layer in params["layers"].values()
    ]
    head = params.get("lm_head", params["embed_tokens"])["weight"]
    x = np.ones((BATCH, head.shape[1]), np.float32)
    weights = jax.tree.map(jnp.transpose, (layers, head)) if transpose_weights else (layers, head)
    jitted = jax.jit(products, compiler_options=CPU_COMPILER_OPTIONS)
    return lambda: jax.block_until_ready(jitted(*weights, x.T if transpose_x else x))


def median_steps(cases: dict[str, Callable[[], object]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(NUM_TURNS):
        for name, step in cases.items():
            step()  # an engine's step that was in flight after its last turn has long finished
            for _ in range(STEPS_PER_TURN):
                start = time.perf_counter()
                step()
                samples[name].append(time.perf_counter() - start)
            time.sleep(2 * samples[name][-1])
    medians = {name: statistics.median(own) for name, own in samples.items()}
    for name, seconds in medians.items():
        print(f"  {name:<18} {seconds * 1e3:6.2f} ms")
    for name in [name for name in SIZES if name != "base" and name in medians]:
        report(f"{name} / base", medians[name] / medians["base"], at_most=1.15)
    return medians


def main() -> None:
    args = make_parser(__doc__, ("products", "sizes"), ("products", "sizes")).parse_args()
    engines, params = {}, None
    for name in SIZES if "sizes" in args.parts else ["base"]:
        num_pages, max_model_len = SIZES[name]
        llm = LLM(
            args.model,
            params=params,
            dtype="float32",
            num_pages=num_pages,
            max_model_len=max_model_len,
            max_num_batched_tokens=BATCH * PROMPT_LEN,  # one prefill step, so that all contexts are equal
        )
        engines[name], params = llm.engine, llm.params
        for index, prompt in enumerate(random_job([PROMPT_LEN] * BATCH, []).prompts):
            llm.engine.add_request(str(index), prompt, greedy(512))
        llm.engine.step()

    print(f"A decode step of {BATCH}")
    steps: dict[str, Callable[[], object]] = {name: engine.step for name, engine in engines.items()}
    layouts = [*XLA_LAYOUTS, OWN_KERNEL] if is_enabled() else [*XLA_LAYOUTS]
    products = {layout: products_alone(params, layout) for layout in layouts if "products" in args.parts}
    medians = median_steps(steps | products)
    if products:
        step = medians["base"]
        print(f"  base / XLA's fastest products: {step / min(medians[name] for name in XLA_LAYOUTS):.2f}")
        report("base / fastest products", step / min(medians[name] for name in products), at_most=1.35)
    if "sizes" in args.parts:
        print("A decode step of 1")
        for engine in engines.values():
            for index in range(1, BATCH):
                engine.abort_request(str(index))
        median_steps(steps)


if __name__ == "__main__":
    main()
