"""A draft model's speed-up, and what speculation costs where it cannot help.

python -m benchmarks.draft_model
python -m benchmarks.draft_model --parts greedy sampled --fixed    # always the most drafts, for comparison
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cpu_workloads import MODEL, report
from pagejax import LLM, SamplingParams
from pagejax.models import load_model, open_model, save_checkpoint

QUESTIONS = [
    "Write a Python function that merges two sorted lists.",
    "Explain how a refrigerator works.",
    "Write a short story about a lighthouse keeper.",
    "List the planets of the solar system, with one fact about each.",
]
PARTS = ("greedy", "sampled", "useless", "load", "ngram")


def compare(
    name: str,
    plain: LLM,
    drafting: LLM,
    params: SamplingParams,
    batches: Sequence[Sequence[str]],
    target: float,
) -> None:
    """The engines take turns at each batch. The first compiles, and is where the drafts are first timed."""
    seconds, ratios, num_same, num_texts = {plain: 0.0, drafting: 0.0}, [], 0, 0
    for index, batch in enumerate(batches):
        if index == 1:
            before = drafting.engine.stats()
        chats, texts, times = [[{"role": "user", "content": question}] for question in batch], {}, {}
        for llm in (plain, drafting)[:: -1 if index % 2 else 1]:
            llm.reset_prefix_cache()
            start = time.perf_counter() - llm.engine.compile_seconds
            texts[llm] = [output.outputs[0].token_ids for output in llm.chat(chats, params, use_tqdm=False)]
            times[llm] = time.perf_counter() - llm.engine.compile_seconds - start
            seconds[llm] += times[llm] if index else 0
        ratios += [times[plain] / times[drafting]] if index else []
        num_same += sum(a == b for a, b in zip(texts[plain], texts[drafting], strict=True))
        num_texts += len(batch)
    after, num_tokens = drafting.engine.stats(), sum(map(len, batches[1:])) * params.max_tokens
    num_accepted = after.num_accepted_draft_tokens - before.num_accepted_draft_tokens
    print(
        f"{name}: {num_tokens / seconds[plain]:.1f} tokens/s plain, {num_tokens / seconds[drafting]:.1f} "
        f"drafting; {num_accepted} of {after.num_draft_tokens - before.num_draft_tokens} drafts accepted; "
        f"{num_same} of {num_texts} outputs equal; "
        f"batches from {min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f}"
    )
    report("speed-up, prefills included", seconds[plain] / seconds[drafting], at_least=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default=MODEL)
    parser.add_argument("--quantization", default="int8", help="Of the draft.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tokens", type=int, default=64, help="New tokens of each request.")
    parser.add_argument("--load", type=int, default=32, help="Requests at once, in that part.")
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()

    sizes = {"max_model_len": 256, "max_num_seqs": args.load, "num_pages": 16 * args.load}
    plain = LLM(args.model, **sizes)

    def engine(**config: object) -> LLM:
        config |= {"num_speculative_tokens": 7, "adaptive": not args.fixed}
        return LLM(args.model, params=plain.params, speculative_config=config, **sizes)

    greedy = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True)
    sampled = SamplingParams(temperature=0.8, seed=0, max_tokens=args.tokens, ignore_eos=True)
    singly = [[question] for question in ["Describe a cat.", *QUESTIONS]]
    if {"greedy", "sampled", "load"} & set(args.parts):
        with engine(model=args.draft, quantization=args.quantization) as drafting:
            if "greedy" in args.parts:
                compare("One request, greedy", plain, drafting, greedy, singly, 1)
            if "sampled" in args.parts:
                compare("One request, temperature 0.8", plain, drafting, sampled, singly, 1)
            if "load" in args.parts:
                batch = [f"{index}. {QUESTIONS[index % len(QUESTIONS)]}" for index in range(args.load)]
                compare(f"{args.load} requests", plain, drafting, greedy, [batch] * 9, 0.97)
    if "useless" in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            source = open_model(args.draft, load_format="dummy")
            save_checkpoint(source, load_model(source).params, Path(folder, "random"))
            with engine(model=Path(folder, "random"), quantization=args.quantization) as drafting:
                compare("A draft with random weights", plain, drafting, greedy, singly * 5, 0.97)
    if "ngram" in args.parts:
        with engine(method="ngram") as drafting:
            compare("N-grams on new text, temperature 0.8", plain, drafting, sampled, singly * 5, 0.97)


if __name__ == "__main__":
    main()
