"""Sends streamed requests to an OpenAI-compatible server, and times what comes back."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp

from pagejax.runtime.cli.bench.workload import BenchRequest


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    base_url: str  # without /v1
    model: str | None = None  # None: the first that the server lists
    chat: bool = False
    api_key: str | None = None
    timeout_seconds: float = 600.0
    extra_body: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"ignore_eos": True})

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self.timeout_seconds),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        )


@dataclasses.dataclass(kw_only=True)
class Result:
    """One request. Times are `time.perf_counter()` values."""

    priority: int
    start: float
    end: float = 0.0
    chunk_times: list[float] = dataclasses.field(default_factory=list)  # of the chunks that brought tokens
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


async def run_load(
    target: Target, requests: Sequence[BenchRequest], max_concurrency: int | None = None
) -> list[Result]:
    """A request's clock starts when it is sent, so not while `max_concurrency` holds it back."""
    slots = asyncio.Semaphore(max_concurrency or len(requests))
    async with target.session() as session:
        if target.model is None:
            target = dataclasses.replace(target, model=await _first_model(session, target))
        start = time.perf_counter()

        async def send_on_time(request: BenchRequest) -> Result:
            await asyncio.sleep(start + request.send_time - time.perf_counter())
            async with slots:
                return await send(session, target, request)

        return await asyncio.gather(*map(send_on_time, requests))


async def _first_model(session: aiohttp.ClientSession, target: Target) -> str:
    url = f"{target.base_url}/v1/models"
    try:
        async with session.get(url, allow_redirects=False) as response:
            await _check_status(response)
            return str(json.loads(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise OSError(f"Cannot list the models at {url} ({error}). Check --base_url.") from None


async def send(session: aiohttp.ClientSession, target: Target, request: BenchRequest) -> Result:
    body: dict[str, Any] = {
        "model": target.model,
        "max_tokens": request.max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if target.chat:
        body["messages"] = [{"role": "user", "content": request.prompt}]
    else:
        body["prompt"] = request.prompt
    if request.priority:  # not every server knows the field
        body["priority"] = request.priority
    url = f"{target.base_url}/v1/{'chat/' if target.chat else ''}completions"
    result = Result(priority=request.priority, start=time.perf_counter())
    try:
        async with session.post(url, json={**body, **target.extra_body}, allow_redirects=False) as response:
            await _check_status(response)
            await _read_events(response, result)
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        result.error = str(error) or type(error).__name__
    result.end = time.perf_counter()
    return result


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    text = await response.text(errors="replace")
    try:
        text = str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = " ".join(text.split())
    raise ValueError(f"HTTP {response.status}: {text[:200]}")


async def _read_events(response: aiohttp.ClientResponse, result: Result) -> None:
    finished = False
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        event = json.loads(data)
        if "error" in event:
            raise ValueError(f"Error in the stream: {event['error']}")
        for choice in event["choices"]:
            finished |= bool(choice.get("finish_reason"))
            delta = choice.get("delta") or {}
            has_text = choice.get("text") or any(value for name, value in delta.items() if name != "role")
            # Many servers open with a chunk for the role and close with one for the finish reason.
            if has_text or not ("role" in delta or choice.get("finish_reason")):
                result.chunk_times.append(time.perf_counter())
        if usage := event.get("usage"):
            result.prompt_tokens, result.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if not finished:
        raise ValueError("The stream ended without a finish reason.")
    result.chunk_times = result.chunk_times or [time.perf_counter()]
    result.output_tokens = result.output_tokens or len(result.chunk_times)  # where a server sends no usage
