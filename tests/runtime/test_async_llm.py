import asyncio
import contextlib
import dataclasses

import jax
import pytest

from pagejax import AsyncLLM, InvalidRequestError, RequestOutputKind, SamplingParams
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


def test_chat_gives_what_the_server_gives(llm, server):
    messages = [{"role": "user", "content": "Hi"}]
    deltas = dataclasses.replace(GREEDY, output_kind=RequestOutputKind.DELTA)

    async def main():
        whole = await last(llm.chat(messages, GREEDY, priority=1, add_generation_prompt=False))
        return whole, [each.outputs[0] async for each in llm.chat(messages, deltas)]

    whole, pieces = asyncio.run(main())
    assert llm.get_tokenizer().decode(whole.prompt_token_ids) == "<|im_start|>user\nHi<|im_end|>\n"
    answer = call(server, "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 12})
    content = answer.json["choices"][0]["message"]["content"]
    assert "".join(piece.text for piece in pieces) == pieces[-1].content == content
    assert all(len(piece.weight_versions) == len(piece.token_ids) for piece in pieces)


def test_requests_wait_out_a_sleep_and_can_be_aborted_in_it(llm):
    original = llm.engine.params

    async def main():
        expected = await last(llm.generate("Hi", GREEDY))
        open_one = llm.generate("Hi", ENDLESS, "open")
        await anext(open_one)
        await llm.update_params(original, keep_kv=True)
        await llm.sleep(level=2)
        new = asyncio.create_task(last(llm.generate("Hi", GREEDY)))
        await llm.abort("open")
        assert (await last(open_one)).outputs[0].finish_reason == "abort"
        with pytest.raises(RuntimeError, match="update_params before wake_up"):
            await llm.wake_up()
        assert not (await asyncio.wait([new], timeout=0.05))[0]
        await llm.update_params(original)
        await llm.wake_up()
        assert (await new).outputs == expected.outputs

    asyncio.run(asyncio.wait_for(main(), 60))


def test_requests_wait_for_the_weights_that_a_trainer_has_donated(llm):
    original = llm.engine.params
    lent = jax.tree.map(lambda array: array + 0, original)

    async def main():
        await llm.update_params(lent)
        lent["norm"]["weight"].delete()
        waiting = asyncio.create_task(last(llm.generate("Hi", GREEDY)))
        assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        await llm.update_params(original)
        assert (await waiting).outputs[0].finish_reason == "length"

    asyncio.run(asyncio.wait_for(main(), 60))
