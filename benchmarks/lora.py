"""What eight adapters of rank 16 cost a batch of 32: python -m benchmarks.lora [model] [--dtype=bfloat16]

Each adapter changes every projection. The base is an engine without `enable_lora`, on the same weights. The
engines take turns, so that a change in the machine's speed hits all alike.
"""

import argparse
import statistics
import time

import jax
import numpy as np
from flax import nnx

from pagejax import LLM, LoRARequest, SamplingParams
from pagejax.models import add_lora, load_model

BATCH, NUM_ADAPTERS, RANK, PROMPT_TOKENS = 32, 8, 16, 16


def tokens_per_second(
    llm: LLM, requests: list[LoRARequest] | None, seed: int, num_tokens: int
) -> list[float]:
    """Of the whole batch with its prefill, and of its decode steps alone."""
    prompts = np.random.default_rng(seed).integers(0, 256, (BATCH, PROMPT_TOKENS))
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
    start = time.monotonic()
    outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    end, decoding_since = time.monotonic(), max(output.metrics.first_token_time or 0 for output in outputs)
    return [BATCH * num_tokens / (end - start), BATCH * (num_tokens - 1) / (end - decoding_since)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--lora_dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="new ones for each request")
    args = parser.parse_args()

    model = load_model(args.model, dtype=args.dtype)
    options = {"params": model.params, "dtype": args.dtype, "skip_tokenizer_init": True, "num_pages": 512}
    options |= {"max_num_seqs": BATCH, "max_num_batched_tokens": BATCH * PROMPT_TOKENS}
    base = LLM(args.model, **options)
    slots = {"max_loras": NUM_ADAPTERS, "max_lora_rank": RANK, "lora_dtype": args.lora_dtype}
    adapted = LLM(args.model, **options, **slots, enable_lora=True)
    random, start = np.random.default_rng(0), nnx.state(add_lora(model, RANK), nnx.LoRAParam)
    requests, seconds = [], []
    for number in range(NUM_ADAPTERS):
        adapter = jax.tree.map(lambda factor: random.normal(0, 0.02, factor.shape).astype(np.float32), start)
        began = time.monotonic()
        requests.append(adapted.update_lora(str(number), adapter))
        seconds.append(time.monotonic() - began)
    cases = [(base, None), (adapted, requests * (BATCH // NUM_ADAPTERS))]
    for case in cases:
        tokens_per_second(*case, seed=0, num_tokens=2)  # compiles
    print(f"{args.model}, {args.dtype}, {jax.devices()[0].device_kind}. Tokens/s with the prefill (without):")
    costs = []
    for seed in range(1, args.rounds + 1):
        plain, own = (np.array(tokens_per_second(*case, seed, args.tokens)) for case in cases)
        print("base {:.0f} ({:.0f}), adapters {:.0f} ({:.0f})".format(*plain, *own), flush=True)
        costs.append(1 - own / plain)
    whole, decode = np.median(costs, axis=0)
    print(f"{NUM_ADAPTERS} adapters cost {whole:.1%} ({decode:.1%}) of the base's rate. The target is 15%.")
    print(f"update_lora takes {statistics.median(seconds) * 1e3:.0f} ms.")


if __name__ == "__main__":
    main()
