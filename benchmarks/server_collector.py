"""The garbage collector's pauses in each process of a busy server, with a device that costs nothing.

    python -m benchmarks.server_collector

Clients keep 256 requests running and as many waiting, with long prompts; one in ten leaves early. A pause is
the CPU time of the thread that collects.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path

from benchmarks.cpu_workloads import MODEL, report
from benchmarks.server_process import ServerProcess, child_environment
from benchmarks.server_tokens import CONFIG, FREE_DEVICE

TARGET_MS = 20
NUM_RUNNING, PROMPT_LEN, OUTPUT_LEN = 256, 2000, 256
RECORDER = """
import gc, os, time
log, began = open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.log"), "a", buffering=1), [0.0]

def record(phase, info):
    if phase == "start":
        began[0] = time.thread_time()
    else:
        seconds = time.thread_time() - began[0]
        print(time.monotonic(), seconds, info["collected"], info["generation"], file=log)

gc.callbacks.append(record)
"""


async def request(port: int, number: int) -> None:
    rng = random.Random(number)
    prompt = rng.choices(range(CONFIG["vocab_size"]), k=PROMPT_LEN)
    fields = {"max_tokens": OUTPUT_LEN, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps({"prompt": prompt, **fields}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**26)
    writer.write(
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(status)
    await reader.readuntil(b"data: [DONE]" if number % 10 else b"data: ")
    writer.close()


async def load(port: int, numbers: range) -> None:
    remaining = iter(numbers)

    async def client() -> None:
        for number in remaining:
            await request(port, number)

    await asyncio.gather(*(client() for _ in range(2 * NUM_RUNNING)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        Path(folder, "sitecustomize.py").write_text(RECORDER)
        flags = (
            f"{folder} --load_format=dummy --tokenizer={MODEL} --num_pages=65536 --max_num_seqs={NUM_RUNNING}"
        )
        env = {"PYTHONPATH": f"{child_environment()['PYTHONPATH']}:{folder}"}
        with ServerProcess(*flags.split(), entry=("-P", "-c", FREE_DEVICE), env=env) as server:
            asyncio.run(load(server.port, range(-4, 0)))
            start = time.monotonic()
            asyncio.run(load(server.port, range(args.requests)))
            for name, pid in {"step loop": server.process.pid, "API server": server.children()[0]}.items():
                lines = [
                    map(float, line.split()) for line in Path(folder, f"{pid}.log").read_text().splitlines()
                ]
                pauses = [pause for when, *pause in lines if when > start]
                in_cycles = sum(num_freed for _, num_freed, _ in pauses) / args.requests
                seconds, _, generation = max(pauses)
                print(f"{name}: {len(pauses)} collections, which freed {in_cycles:.1f} objects a request")
                report(
                    f"longest pause in ms, of generation {generation:.0f}", 1e3 * seconds, at_most=TARGET_MS
                )


if __name__ == "__main__":
    main()
