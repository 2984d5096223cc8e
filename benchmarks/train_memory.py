"""The memory of one float32 gradient of the mean logprob, by the length of the sequence.

python -m benchmarks.train_memory                # what XLA allocates, from compiling alone
python -m benchmarks.train_memory --run 4096     # also runs it, and gives the whole process's peak
"""

import argparse
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.models import CausalLM, ModelSource, load_model, open_model


def compiled_gradient(model: CausalLM, length: int) -> jax.stages.Compiled:
    gradient = jax.grad(lambda params, ids: model.with_params(params).token_logprobs(ids).mean())
    return jax.jit(gradient).lower(model.params, jax.ShapeDtypeStruct((1, length), jnp.int32)).compile()


def gradient_bytes(source: ModelSource, length: int) -> dict[str, int]:
    sizes = compiled_gradient(source._module, length).memory_analysis()
    return {
        "weights": sizes.argument_size_in_bytes,
        "gradient": sizes.output_size_in_bytes,
        "temporaries": sizes.temp_size_in_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[2048, 4096, 8192])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--run", action="store_true")
    args = parser.parse_args()
    source = open_model(args.model, weights=args.run)
    for length in args.lengths:
        if args.run:
            model = load_model(source)
            gradient, start = compiled_gradient(model, length), time.perf_counter()
            ids = np.random.default_rng(0).integers(source.shape.vocab_size, size=(1, length), dtype=np.int32)
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(model.params, ids)))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print(f"{length} tokens: {time.perf_counter() - start:.0f} s, peak resident {peak / 1e9:.2f} GB")
        else:
            sizes = gradient_bytes(source, length)
            sizes["total"] = sum(sizes.values())
            print(
                f"{length} tokens:", ", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in sizes.items())
            )


if __name__ == "__main__":
    main()
