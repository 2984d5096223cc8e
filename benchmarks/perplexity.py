"""What each scheme of `quantization` costs in perplexity, through the engine. It times nothing.

python -m benchmarks.perplexity --text book.txt    # any long text
python -m benchmarks.perplexity --text book.txt --dtype bfloat16    # on an H100, fp8 rounds activations too
"""

import math
from pathlib import Path

import numpy as np

from benchmarks.cpu_workloads import make_parser, report
from pagejax import LLM, SamplingParams

MOST_PERCENT = {"int8": 1, "fp8": 1, "int4": None}
PASSAGE = 1024


def surprisals(llm: LLM, text: Path, num_tokens: int = 8192) -> np.ndarray:
    """Of each of the first tokens, given those before it in its passage."""
    ids = llm.get_tokenizer().encode(text.read_text(errors="replace"))[:num_tokens]
    passages = [ids[start : start + PASSAGE] for start in range(0, len(ids), PASSAGE)]
    outputs = llm.generate(passages, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    scored = (each for output in outputs for each in output.prompt_logprobs or () if each)
    return -np.array([next(iter(each.values())).logprob for each in scored])


def main() -> None:
    parser = make_parser(__doc__, list(MOST_PERCENT), list(MOST_PERCENT))
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()

    def measure(scheme: str | None) -> np.ndarray:
        sizes = {"num_pages": 128, "max_model_len": 2 * PASSAGE, "max_num_seqs": 1}
        with LLM(args.model, dtype=args.dtype, quantization=scheme, **sizes) as llm:
            return surprisals(llm, args.text, args.tokens)

    plain = measure(None)
    print(f"{args.dtype}: perplexity {math.exp(plain.mean()):.3f} on {len(plain)} tokens", flush=True)
    for scheme in args.parts:
        excess = measure(scheme) - plain
        percent, error = 100 * math.expm1(excess.mean()), 100 * excess.std() / math.sqrt(len(excess))
        print(f"{scheme}: {math.exp(plain.mean() + excess.mean()):.3f}, {percent:+.2f}% +- {error:.2f}")
        if MOST_PERCENT[scheme]:
            report("% change", percent, at_most=MOST_PERCENT[scheme])


if __name__ == "__main__":
    main()
