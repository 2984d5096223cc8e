import asyncio
import contextlib

import jax
import pytest

from pagejax import AsyncLLM, InvalidRequestError, SamplingParams
from pagejax.runtime.async_llm import EngineStoppedError
from tests.support.servers import call

GREEDY = SamplingParams(temperature=0, max_tokens=12)
ENDLESS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_pages": 2048}


@pytest.fixture(scope="module")
def llm(checkpoint):
    with AsyncLLM(checkpoint, **SIZES) as llm:
        yield llm


async def last(outputs):
    return [output async for output in outputs][-1]


def test_concurrent_requests_give_what_the_server_gives(llm, server):
    prompts = ["One", "Two", "Three, and a longer one"]

    async def main():
        return await asyncio.gather(*(last(llm.generate(prompt, GREEDY)) for prompt in prompts))

    body = {"prompt": prompts, "temperature": 0, "max_tokens": 12}
    expected = [choice["text"] for choice in call(server, "/v1/completions", body).json["choices"]]
    assert [output.outputs[0].text for output in asyncio.run(main())] == expected


def test_closing_cancelling_and_abort_end_a_request(llm):
    async def main():
        async with contextlib.aclosing(llm.generate("Hi", ENDLESS)) as closed:
            await anext(closed)
        cancelled, aborted = llm.generate("Hi", ENDLESS), llm.generate("Hi", ENDLESS, "mine")
        await anext(cancelled), await anext(aborted)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(last(cancelled), 0.01)
        await llm.abort("mine")
        assert (await last(aborted)).outputs[0].finish_reason == "abort"
        assert llm.stats.ranks[0].num_held_pages == 0

    asyncio.run(main())


def test_a_refused_request_disturbs_no_other(llm):
    async def main():
        first = llm.generate("Hi", ENDLESS, "same")
        before = len((await anext(first)).outputs[0].token_ids)
        for prompt in ("", "Hi"):
            with pytest.raises(InvalidRequestError):
                await last(llm.generate(prompt, GREEDY, "same"))
        await last(llm.generate("Hi", GREEDY))
        output = await anext(first)
        assert (
            not output.finished and len(output.outputs[0].token_ids) > before + 10
        )  # only the newest is kept
        await first.aclose()

    asyncio.run(main())


def test_update_params(llm):
    original = llm.engine.params

    async def main():
        before = await last(llm.generate("Hi", GREEDY))
        with pytest.raises(ValueError):
            await llm.update_params({})
        await llm.update_params(jax.tree.map(lambda array: -array, original))
        after = await last(llm.generate("Hi", GREEDY))
        assert after.weight_version == before.weight_version + 1
        assert after.outputs[0].token_ids != before.outputs[0].token_ids

    try:
        asyncio.run(main())
    finally:
        asyncio.run(llm.update_params(original))


def test_close_ends_open_and_later_requests(checkpoint):
    async def main(llm):
        outputs = llm.generate("Hi", ENDLESS)
        await anext(outputs)
        llm.close()
        for generator in (outputs, llm.generate("Hi", GREEDY)):
            with pytest.raises(EngineStoppedError):
                await last(generator)

    with AsyncLLM(checkpoint, **SIZES) as llm:
        asyncio.run(main(llm))
