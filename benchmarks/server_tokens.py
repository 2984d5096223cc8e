"""Streamed tokens per CPU second of all the server's processes, with a device that costs nothing.

    python -m benchmarks.server_tokens --against=ANOTHER_CHECKOUT/src

The device answers each step at once, with fixed tokens. With --step_ms it sleeps like a real one, so that a
server which keeps up sends each token in a chunk of its own. Without, a chunk has all that its reader missed.
"""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.server_process import ServerProcess

TARGET = 3
NUM_STREAMS = 256
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 1),
    **dict.fromkeys(["hidden_size", "intermediate_size"], 16),
    "vocab_size": 49152,
    "max_position_embeddings": 4096,
}
FREE_DEVICE = """
import os, sys, time
import numpy as np
from pagejax.runtime.cli import engine_flags
from pagejax.runtime.cli.main import main

def start_engine(options, start=engine_flags.start_engine):
    engine = start(options)
    result, due = sys.modules[engine.runner.__module__].StepResult, [0.0]

    def launch(_, step):
        if pause := float(os.environ.get("STEP_MS", 0)) / 1000:
            time.sleep(max(due[0] - time.monotonic(), 0))
            due[0] = time.monotonic() + pause
        return result(np.arange(1000, 1000 + step.bucket.num_rows, dtype=np.int32), None, [])

    engine.runner.launch = launch
    engine.runner.warm_up = lambda *_: None
    return engine

engine_flags.start_engine = start_engine
main()
"""


def cpu_seconds(server: ServerProcess) -> list[float]:
    stats = (Path(f"/proc/{each}/stat").read_text() for each in (server.process.pid, *server.children()))
    return [sum(map(int, s.rpartition(") ")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK") for s in stats]


async def stream(port: int, index: int, num_tokens: int) -> int:
    """The number of chunks."""
    messages = [{"role": "user", "content": f"Tell story {index}."}]
    fields = {"max_tokens": num_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps({"messages": messages, **fields}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**26)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(status)
    answer = await reader.readuntil(b"data: [DONE]")
    writer.close()
    return answer.count(b"data: {")


async def load(port: int, num_tokens: int) -> int:
    return sum(await asyncio.gather(*(stream(port, index, num_tokens) for index in range(NUM_STREAMS))))


def measure(name: str, server: ServerProcess, num_tokens: int) -> float:
    tokens_before, before = server.metrics()("generation_tokens_total"), cpu_seconds(server)
    num_chunks = asyncio.run(load(server.port, num_tokens))
    seconds = [after - earlier for after, earlier in zip(cpu_seconds(server), before, strict=True)]
    if (count := server.metrics()("generation_tokens_total") - tokens_before) != NUM_STREAMS * num_tokens:
        raise RuntimeError(f"Only {count} tokens came back.")
    shares = " + ".join(f"{1e6 * each / count:.1f}" for each in seconds)
    print(f"{name}: {count / sum(seconds):,.0f} tokens a CPU second, {shares} us a token, ", end="")
    print(f"{count / num_chunks:.1f} tokens a chunk")
    return count / sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", required=True, help="the src folder of the version to compare with")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--step_ms", default="0")
    parser.add_argument("--output_len", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        flags = f"""{folder} --load_format=dummy --tokenizer={args.tokenizer} --num_pages=32768
            --max_num_seqs={NUM_STREAMS} --max_num_batched_tokens={NUM_STREAMS}""".split()
        entry, env = ("-P", "-c", FREE_DEVICE), {"STEP_MS": args.step_ms}
        ours = ServerProcess(*flags, entry=entry, env=env)
        with ours, ServerProcess(*flags, entry=entry, env=env | {"PYTHONPATH": args.against}) as other:
            for server in (ours, other):
                asyncio.run(load(server.port, 32))
            ratios = [
                measure("ours ", ours, args.output_len) / measure("other", other, args.output_len)
                for _ in range(args.rounds)
            ]
    print(f"ours over the other, median of {args.rounds}: {statistics.median(ratios):.2f}   target {TARGET}")


if __name__ == "__main__":
    main()
