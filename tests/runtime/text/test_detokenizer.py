"""Incremental text, stop strings and chat templates."""

import random

import pytest
import tokenizers
from tokenizers import decoders, models

from pagejax import InvalidRequestError, SamplingParams
from pagejax.runtime.text.detokenizer import Detokenizer
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.support.engines import generate, greedy
from tests.support.tiny import write_json

PIECES = ["xa", "bc", "d", "▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in range(256))]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Llama 2's kind of tokenizer: it falls back to bytes, and strips a text's first space."""
    path = tmp_path_factory.mktemp("sentencepiece")
    backend = tokenizers.Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(PIECES)}, [], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(path / "tokenizer.json"))
    template = "{{ messages[0].content.__class__.__mro__ }}"
    write_json(
        path / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template},
    )
    return Tokenizer(path)


def stream(tokenizer, token_ids, prompt_ids=(0,), **options):
    """The text after each token and after the end, and the stop string."""
    detokenizer, texts, stop = Detokenizer(tokenizer, prompt_ids, SamplingParams(**options)), [], None
    for token in token_ids:
        stop = detokenizer.add(token, may_stop=True)
        texts.append(detokenizer.text)
        if stop:
            break
    stop = detokenizer.flush() or stop
    return [*texts, detokenizer.text], stop


def test_a_stop_string_across_tokens_is_never_shown(sentencepiece):
    assert stream(sentencepiece, [0, 1, 2], stop="ab") == (["x", "x", "x"], "ab")
    assert stream(sentencepiece, [0, 1, 2], stop="ab", include_stop_str_in_output=True)[0][-1] == "xab"
    assert stream(sentencepiece, [0, 1, 2], stop=["bc", "abc"]) == (["x", "x", "x"], "abc")


def test_held_back_text_is_delivered_at_the_end(sentencepiece):
    assert stream(sentencepiece, [0, 1, 2], stop="dz") == (["xa", "xabc", "xabc", "xabcd"], None)


def test_the_first_token_keeps_its_space(sentencepiece):
    assert stream(sentencepiece, [4], prompt_ids=[3])[0][-1] == " world"
    assert [sentencepiece.token_bytes(token) for token in (4, 5 + 0xF0)] == [b" world", b"\xf0"]


def test_an_emoji_over_four_tokens_arrives_whole(sentencepiece, llm):
    for tokenizer, first_byte in ((sentencepiece, 5), (llm.get_tokenizer(), 0)):
        texts, _ = stream(tokenizer, [first_byte + byte for byte in "🦊".encode()])
        assert texts == ["", "", "", "🦊", "🦊"]


def test_any_tokens_stream_to_the_full_decode(llm):
    tokenizer, rng = llm.get_tokenizer(), random.Random(0)
    for _ in range(300):
        token_ids, prompt_ids = rng.choices(range(300), k=12), [rng.choice([65, 0xF0])]
        texts, _ = stream(tokenizer, token_ids, prompt_ids)
        assert all(texts[-1].startswith(text) for text in texts)
        assert texts[-1] == tokenizer.decode(token_ids, skip_special_tokens=True)
        with_special, _ = stream(tokenizer, token_ids, prompt_ids, skip_special_tokens=False)
        assert with_special[-1] == tokenizer.decode(token_ids)
    assert b"".join(map(tokenizer.token_bytes, range(256))) == bytes(range(256))


def test_an_invalid_byte_after_valid_ones_loses_no_text(sentencepiece):
    token_ids = [*(5 + byte for byte in "é".encode()), 5 + 0xFF, 2, 4]
    assert stream(sentencepiece, token_ids)[0][-1] == "é\ufffdd world"


def test_chat_renders_the_template(llm):
    messages = [{"role": "user", "content": "Hi"}]
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    first, second = llm.chat([messages, messages], greedy(4), use_tqdm=False)
    assert first.prompt == text
    assert first.outputs == second.outputs == generate(llm, text, greedy(4))[0].outputs


def test_a_template_cannot_leave_its_sandbox_or_be_replaced(sentencepiece):
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(InvalidRequestError, match="unsafe"):
        sentencepiece.render_chat(messages)
    with pytest.raises(InvalidRequestError, match="may not set"):
        sentencepiece.render_chat(messages, chat_template_kwargs={"chat_template": "x"})
