"""Incremental text and stop strings."""

import random
import sys

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import decoders, models

from pagejax import SamplingParams
from pagejax.runtime.text.detokenizer import Detokenizer
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.runtime.text.vocabularies import (
    ALL_KINDS,
    BOS,
    EOS,
    INST,
    KINDS,
    byte_ids,
    spell,
    tokenizer_of,
    write_backend,
    write_sentencepiece_model,
)
from tests.support.engines import generate, greedy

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
    return Tokenizer(write_backend(path, backend, eos_token=None))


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


@pytest.mark.parametrize("kind", KINDS)
def test_an_emoji_over_four_tokens_arrives_whole(kind):
    texts, _ = stream(tokenizer_of(kind), spell(kind, "🦊"))
    assert texts == ["", "", "", "🦊", "🦊"]


def test_an_invalid_byte_after_valid_ones_loses_no_text(sentencepiece):
    token_ids = [*(5 + byte for byte in "é".encode()), 5 + 0xFF, 2, 4]
    assert stream(sentencepiece, token_ids)[0][-1] == "é\ufffdd world"


def random_ids(rng, kind, num_runs):
    """Any tokens, special ones, ids that the tokenizer lacks, and whole, cut and invalid characters."""
    size, token_ids = tokenizer_of(kind).num_ids, []
    for _ in range(num_runs):
        runs = [[rng.randrange(size)], [size - 1 - rng.randrange(min(size, 100))], [rng.randrange(4)] * 7]
        runs += [[rng.randrange(4)], [size + rng.randrange(9)]]
        if kind in KINDS:
            whole = spell(kind, rng.choice(" aé你🎉"))
            runs += [whole, whole * 3, whole[: rng.randrange(4)], whole[rng.randrange(4) :]]
        token_ids += rng.choice(runs)
    return token_ids


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_prompt_and_stream_are_the_decode_of_all_ids(kind, skip):
    tokenizer, rng = tokenizer_of(kind), random.Random(f"{kind} {skip}")
    for _ in range(1500):
        token_ids = random_ids(rng, kind, rng.randint(1, 8))
        cut = rng.randint(0, len(token_ids))
        texts, _ = stream(tokenizer, token_ids[cut:], token_ids[:cut], skip_special_tokens=skip)
        assert all(texts[-1].startswith(text) for text in texts)
        whole, prompt = tokenizer.decode(token_ids, skip), tokenizer.decode(token_ids[:cut], skip)
        if not whole.startswith(prompt):  # the answer completed the prompt's last character
            assert whole.endswith(texts[-1]) and texts[-1][0] > "\x7f"
            start = whole.removesuffix(texts[-1])
            assert prompt.removeprefix(start) in ("\ufffd", "\ufffd" * 2, "\ufffd" * 3)
        else:
            assert prompt + texts[-1] == whole
        library = tokenizer.backend.decode(token_ids, skip)
        if kind in ("byte_level", "tekken") or "\ufffd" not in library:
            assert whole == library


def test_stray_bytes_decode_as_sentencepiece_itself_does(tmp_path):
    tokenizer, rng = Tokenizer(write_sentencepiece_model(tmp_path)), random.Random(0)
    reference = SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for _ in range(500):
        token_ids = random_ids(rng, "tokenizer.model", 6)
        token_ids = [*reference.encode("hi"), *(each for each in token_ids if INST < each < len(reference))]
        assert tokenizer.decode(token_ids) == reference.decode(token_ids)


@pytest.mark.parametrize("kind", KINDS)
def test_token_bytes_spell_the_text(kind):
    tokenizer, text = tokenizer_of(kind), "hi the naïve 你好 🎉\ufffd\n  x"
    assert b"".join(map(tokenizer.token_bytes, byte_ids(kind))) == bytes(range(256))
    spelled = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, add_special_tokens=False)))
    assert spelled.decode() == (text if kind in ("byte_level", "tekken", "gemma") else " " + text)
    assert [tokenizer.token_bytes(token) for token in (INST, tokenizer.num_ids)] == [b"[INST]", b""]


@pytest.mark.parametrize("kind", ["llama2", "mistral", "gemma", "tokenizer.model"])
def test_a_space_survives_whatever_the_prompt_ends_in(kind):
    tokenizer = tokenizer_of(kind)
    word = [tokenizer.backend.token_to_id("▁a")]
    for prompt in (tokenizer.encode("hi 🎉🎉"), [*word, *[INST] * 20], [*word, *spell(kind, "🎉")[:2]]):
        assert stream(tokenizer, word, prompt)[0][-1] == " a"
    assert stream(tokenizer, word, [BOS])[0][-1] == (" a" if kind == "gemma" else "a")


@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_may_complete_the_prompts_last_character(kind):
    token_ids = spell(kind, "a🎉b")
    for cut in (2, 3, 4):
        assert stream(tokenizer_of(kind), token_ids[cut:], token_ids[:cut])[0][-1] == "🎉b"


def count_work(function):
    """The calls that it makes, with the sizes of the sequences that Python functions get."""
    work = 0

    def count(frame, event, _):
        nonlocal work
        arguments = frame.f_locals.values() if event == "call" else ()
        work += 1 + sum(len(each) for each in arguments if isinstance(each, bytes | list | tuple | str))

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("stop", [None, ["ab", "a</s></s>!"]])
@pytest.mark.parametrize("kind", ["byte_level", "llama2"])
def test_runs_of_tokens_without_text_take_linear_work(kind, stop):
    tokenizer = tokenizer_of(kind)

    def work(token, count):
        detokenizer = Detokenizer(tokenizer, spell(kind, "x"), SamplingParams(stop=stop))
        return count_work(
            lambda: [detokenizer.add(each, True) for each in spell(kind, "a") + [token] * count]
        )

    for token in (EOS, tokenizer.num_ids, *spell(kind, b"\xf0\x80")):
        assert work(token, 1000) < 11 * work(token, 100)


@pytest.mark.parametrize(
    ("stop", "before"),
    [("[INST]", "xa"), ("INS", "xa"), ("a[IN", "x"), ("T]b", "xa"), ("a[INST]b", "x"), ("ab", "x")],
)
def test_a_stop_string_counts_in_and_around_a_skipped_token(stop, before):
    tokenizer, token_ids = tokenizer_of("tekken"), [*spell("tekken", "xa"), INST, *spell("tekken", "bc")]
    texts, found = stream(tokenizer, token_ids, stop=stop)
    assert (texts[-1], found) == (before, stop)
    assert stream(tokenizer, token_ids, stop=stop, include_stop_str_in_output=True)[0][-1] == before + stop


def expected_stop(pieces, stops, min_tokens):
    """The text and the stop string, by searching everything after each (piece, is_shown)."""
    for count in range(min_tokens + 1, len(pieces) + 1):
        chars = [(char, i, shown) for i, (piece, shown) in enumerate(pieces[:count]) for char in piece]
        found = []
        for view in (range(len(chars)), [place for place, char in enumerate(chars) if char[2]]):
            text = "".join(chars[place][0] for place in view)
            for stop in stops:
                for start in range(len(text)):
                    if text.startswith(stop, start) and chars[view[start + len(stop) - 1]][1] == count - 1:
                        before = "".join(char for char, _, shown in chars[: view[start]] if shown)
                        found.append((len(before), len(stop), stop, before))
        if found:
            return min(found)[3], min(found)[2]
    return "".join(piece for piece, shown in pieces if shown), None


@pytest.mark.parametrize("skip", [True, False])
def test_stop_strings_match_a_search_of_the_whole_text(skip):
    tokenizer, rng, num_stopped = tokenizer_of("tekken"), random.Random(skip), 0
    words = {text: tokenizer.encode(text, False)[0] for text in ("h", "e", "he", " the", "s", "<", "<s>")}
    for _ in range(3000):
        chosen = rng.choices(list(words), k=8)
        source = "".join(rng.choice([chosen, [word for word in chosen if word != "<s>"] or chosen]))
        stops = [
            source[rng.randrange(len(source)) :][: rng.randint(1, 7)] + rng.choice(["", "e"]) for _ in "ab"
        ]
        min_tokens, include = rng.randrange(6), rng.random() < 0.5
        params = SamplingParams(stop=stops, skip_special_tokens=skip, include_stop_str_in_output=include)
        detokenizer, stop = Detokenizer(tokenizer, [BOS], params), None
        for count, word in enumerate(chosen, 1):
            if stop := detokenizer.add(words[word], count > min_tokens):
                break
        assert detokenizer.flush() is None
        text, expected = expected_stop([(w, w != "<s>" or not skip) for w in chosen], stops, min_tokens)
        assert (detokenizer.text, stop) == (text + (expected if expected and include else ""), expected)
        num_stopped += stop is not None
    assert 1000 < num_stopped < 2500


def test_nothing_follows_a_stop_string_not_even_part_of_a_character():
    tokenizer = tokenizer_of("tekken")
    assert tokenizer.token_bytes(282) == b" \xe4"
    assert stream(tokenizer, [276, 282], stop=" ") == (["hi"] * 3, " ")


def test_a_special_token_as_a_stop_string_ends_a_request(llm):
    (output,) = generate(llm, "a", greedy(8, stop=["<|im_start|>"], logit_bias={257: 100}))[0].outputs
    assert (output.token_ids, output.text, output.stop_reason) == ([257], "", "<|im_start|>")
