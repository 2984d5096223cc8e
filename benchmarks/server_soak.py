"""Soaks a server that has a tiny model and a small cache with mixed requests, a tenth of them disconnecting.

    python -m benchmarks.server_soak

It passes with no 5xx, no lost request, no leaked page and flat memory. Memory is read from /proc.
"""

import argparse
import asyncio
import collections
import json
import random
import sys
import tempfile
import time
from typing import Any

import aiohttp

from benchmarks.server_process import ServerProcess
from tests.support.tiny import write_tiny_checkpoint

NUM_PAGES = 48
MAX_MEMORY_GROWTH = 1.05
FLAGS = (f"--num_pages={NUM_PAGES}", "--max_num_seqs=16", "--max_num_batched_tokens=64", "--headroom_pages=0")


def draw_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = rng.choice(["", "A system prompt that many of the requests share, two pages long. "])
    text += "".join(rng.choices("abcdefgh ", k=rng.randint(1, 40)))
    body = {
        "max_tokens": rng.randint(1, 24),
        "ignore_eos": True,
        "n": rng.choice([1] * 9 + [2]),
        "priority": rng.choice([-1, 0, 0, 0, 1]),
        "stream": rng.random() < 0.5,
        **rng.choice([{}, {}, {"temperature": 0}, {"top_p": 0.9, "seed": 1}, {"frequency_penalty": 1}]),
    }
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if rng.random() < 0.5:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    return "/v1/completions", body | {"prompt": text, "logprobs": rng.choice([None] * 9 + [2])}


async def fetch(session: aiohttp.ClientSession, path: str, body: dict[str, Any], leave_early: bool) -> str:
    async with session.post(path, json=body) as response:
        if response.status != 200:
            return f"status {response.status}"
        if leave_early and body["stream"]:
            await response.content.readline()
            response.close()
            return "disconnected"
        text = await response.text()
    last = json.loads(text.split("\n\n")[-3].removeprefix("data: ") if body["stream"] else text)
    if "error" in last:
        return f"status {last['error']['code']}"
    return "complete" if last["usage"]["completion_tokens"] == body["n"] * body["max_tokens"] else "lost"


async def one_request(session: aiohttp.ClientSession, rng: random.Random) -> str:
    path, body = draw_request(rng)
    leave_early, patience = rng.random() < 0.1, 300.0
    if leave_early:  # while it waits or while it runs, but long before its end
        body["max_tokens"], patience = 300, rng.uniform(0, 0.3)
    try:
        return await asyncio.wait_for(fetch(session, path, body, leave_early), patience)
    except TimeoutError:
        return "disconnected" if leave_early else "lost"
    except aiohttp.ClientError:
        return "lost"


async def soak(url: str, numbers: range, num_clients: int) -> collections.Counter[str]:
    outcomes: collections.Counter[str] = collections.Counter()
    remaining = iter(numbers)

    async def client(session: aiohttp.ClientSession) -> None:
        for number in remaining:
            outcome = await one_request(session, random.Random(number))
            outcomes[outcome] += 1

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(client(session) for _ in range(num_clients)))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    args = parser.parse_args()
    outcomes: collections.Counter[str] = collections.Counter()
    memory = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(str(write_tiny_checkpoint(folder)), *FLAGS) as server,
    ):
        start = time.perf_counter()
        for part in range(5):  # the first fifth fills the allocators' pools
            outcomes += asyncio.run(soak(server.url, range(part, args.requests, 5), args.clients))
            server.wait_for_load(running=0, waiting=0)
            memory.append(server.metrics()("process_resident_memory_bytes") / 2**20)
        seconds, metric, log = time.perf_counter() - start, server.metrics(), server.log

    failed = sum(count for outcome, count in outcomes.items() if outcome.startswith("status"))
    leaked = NUM_PAGES - metric("kv_cache_pages", state="free") - metric("kv_cache_pages", state="cached")
    print(f"{args.requests} requests from {args.clients} clients in {seconds:.0f} s: {dict(outcomes)}")
    print(
        f"{metric('request_success_total', finished_reason='abort'):.0f} samples aborted, "
        f"{metric('num_preemptions_total'):.0f} preemptions, {metric('num_steps_total'):.0f} steps"
    )
    print("resident MiB after each fifth:", " ".join(f"{mib:.1f}" for mib in memory))
    rows = [
        ("error statuses", failed, 0),
        ("lost requests", outcomes["lost"], 0),
        ("leaked pages", leaked, 0),
        ("tracebacks in the log", log.count("Traceback"), 0),
        ("memory, last over first", round(memory[-1] / memory[0], 3), MAX_MEMORY_GROWTH),
    ]
    for name, value, target in rows:
        print(f"{name:<26}{value:>8g}   target at most {target}")
    sys.exit(any(value > target for _, value, target in rows))


if __name__ == "__main__":
    main()
