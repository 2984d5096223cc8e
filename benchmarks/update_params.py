"""The cost of `update_params`, against a plain device copy of the trainer's weights.

python -m benchmarks.update_params
"""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.cpu_workloads import make_parser, report
from pagejax import LLM
from pagejax.models import Params, load_model

CASES = {  # the number of devices that the trainer shards over, and the engine's dtype
    "same_layout": (1, "float32"),
    "cast": (1, "bfloat16"),
    "reshard_and_cast": (2, "bfloat16"),
}


def median_seconds(call: Callable[[], Params]) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def measure(model: str, name: str) -> None:
    num_devices, dtype = CASES[name]
    mesh = jax.make_mesh((num_devices,), ("fsdp",), devices=jax.devices()[:num_devices])
    params = load_model(model, sharding=NamedSharding(mesh, P("fsdp"))).params
    copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
    with LLM(model, params=params, dtype=dtype, skip_tokenizer_init=True, num_pages=512) as llm:

        def update() -> Params:
            llm.update_params(params)
            return llm.params

        ours, plain = median_seconds(update), median_seconds(lambda: copy(params))
    report(f"{name}: {ours * 1e3:.1f} ms over a copy's {plain * 1e3:.1f} ms", ours / plain, at_most=1.5)


def main() -> None:
    args = make_parser(__doc__, list(CASES), list(CASES)).parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    for name in args.parts:
        measure(args.model, name)


if __name__ == "__main__":
    main()
