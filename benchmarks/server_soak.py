"""Soaks a server that has a tiny model and a small cache in all protocols, a tenth of the clients leaving.

    python -m benchmarks.server_soak

It passes with no 5xx, no lost request, no leaked page and flat memory. Memory is read from /proc.
"""

import argparse
import asyncio
import collections
import json
import random
import re
import sys
import tempfile
import time
from typing import Any

import aiohttp

from benchmarks.server_process import ServerProcess
from tests.support.tiny import write_tiny_checkpoint

NUM_PAGES = 48
MAX_MEMORY_GROWTH = 1.05
FLAGS = (
    f"--num_pages={NUM_PAGES}",
    "--max_num_seqs=16",
    "--max_num_batched_tokens=64",
    "--headroom_pages=0",
    "--max_stored_response_bytes=100000",  # so that the store is full after the first fifth
)


def draw_request(rng: random.Random, max_tokens: int) -> tuple[str, dict[str, Any]]:
    text = rng.choice(["", "A system prompt that many of the requests share, two pages long. "])
    text += "".join(rng.choices("abcdefgh ", k=rng.randint(1, 40)))
    body = {
        "ignore_eos": True,
        "priority": rng.choice([-1, 0, 0, 0, 1]),
        "stream": rng.random() < 0.5,
        **rng.choice([{}, {}, {"temperature": 0}, {"top_p": 0.9, "seed": 1}, {"frequency_penalty": 1}]),
    }
    messages, protocol = [{"role": "user", "content": text}], rng.randrange(4)
    if protocol == 0:
        return "/v1/responses", body | {"input": messages, "max_output_tokens": max_tokens}
    if protocol == 1:
        return "/v1/messages", body | {"messages": messages, "max_tokens": max_tokens}
    body |= {"max_tokens": max_tokens, "n": rng.choice([1] * 9 + [2])}
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    if protocol == 2:
        return "/v1/chat/completions", body | {"messages": messages}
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
    texts = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if body["stream"] else [text]
    answers = [each.get("response", each) for each in map(json.loads, texts[-2:])]
    if answers[-1].get("error"):
        return "status of an error event"
    usage = next((each["usage"] for each in reversed(answers) if each.get("usage")), {})
    wanted = body.get("n", 1) * body.get("max_tokens", body.get("max_output_tokens"))
    return "complete" if usage.get("completion_tokens", usage.get("output_tokens")) == wanted else "lost"


async def one_request(session: aiohttp.ClientSession, rng: random.Random) -> str:
    leave_early = rng.random() < 0.1  # while it waits or while it runs, but long before its end
    max_tokens, patience = (300, rng.uniform(0, 0.3)) if leave_early else (rng.randint(1, 24), 300.0)
    path, body = draw_request(rng, max_tokens)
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
