"""Tokenizers as people publish them, chat templates, and prompts that are too long."""

import json
import pickle

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from pagejax import InvalidRequestError
from pagejax.errors import ContextLengthError
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.runtime.text.vocabularies import (
    BOS,
    EOS,
    INST,
    KINDS,
    byte_fallback,
    byte_level,
    tokenizer_of,
    write_backend,
    write_sentencepiece_model,
    write_tekken,
    write_tiktoken,
)
from tests.support.engines import generate, greedy
from tests.support.tiny import write_json

TEXTS = ["hi the world", " hi  there\n\n", "<s>[INST] hi</s>a </s> b", "naïve nai\u0308ve 你好 🎉 12345"]
MESSAGES = [{"role": "user", "content": "hi"}]
TEMPLATE = "{{ bos_token }}[INST] {{ messages[0].content }}{{ eos_token }}"


def as_object(text):
    return {"__type": "AddedToken", "content": text, "lstrip": False, "normalized": False, "rstrip": False}


LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
GEMMA = LLAMA | {"tokenizer_class": "GemmaTokenizer", "pad_token": "<unk>", "mask_token": "<unk>"}
QWEN = {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, "bos_token": None, "unk_token": None}
KIMI = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
SPELLINGS = {  # the model's type, its tokenizer.json, its settings, and whether a text starts with BOS
    "llama2": ("llama", "llama2", LLAMA | {"legacy": False, "eos_token": as_object("</s>")}, True),
    "llama2_legacy": ("llama", "llama2", LLAMA | {"legacy": True, "sp_model_kwargs": {}}, True),
    "llama3": ("llama", "llama3", {"bos_token": "<s>", "clean_up_tokenization_spaces": True}, True),
    "llama3_named_as_llama2": ("llama", "llama3", LLAMA | {"tokenizer_class": "LlamaTokenizerFast"}, True),
    "mistral": ("mistral", "mistral", LLAMA | {"legacy": False, "add_prefix_space": True}, True),
    "mixtral": ("mixtral", "llama2", LLAMA | {"legacy": True, "add_prefix_space": None}, True),
    "qwen2": ("qwen2", "plain", QWEN | {"split_special_tokens": False, "errors": "replace"}, False),
    "qwen3": ("qwen3", "plain", QWEN | {"additional_special_tokens": ["[INST]"]}, False),
    "gemma2": ("gemma2", "gemma", GEMMA, True),
    "gemma3": ("gemma3_text", "gemma", GEMMA | {"extra_special_tokens": {"image_token": "<image>"}}, True),
    "gpt2": ("gpt2", "plain", {"tokenizer_class": "GPT2Tokenizer", "model_max_length": 4}, False),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_ids_and_prompts_are_those_of_transformers(tmp_path, name):
    model_type, kind, settings, has_bos = SPELLINGS[name]
    backend = byte_level(bos=kind == "llama3") if kind in ("llama3", "plain") else byte_fallback(kind)
    backend.enable_truncation(4)  # as training runs leave them
    backend.enable_padding(length=64)
    write_json(
        write_backend(tmp_path, backend, chat_template=TEMPLATE, **settings) / "config.json",
        {"model_type": model_type},
    )
    tokenizer, reference = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text)
        assert tokenizer.encode(text, False) == reference.encode(text, add_special_tokens=False)
    assert (tokenizer.encode("hi")[0] == BOS, tokenizer.eos_token_id) == (has_bos, EOS)
    assert tokenizer.decode(tokenizer.encode("hi , a 's  🎉"), True) == "hi , a 's  🎉"
    assert tokenizer.render_chat(MESSAGES) == reference.apply_chat_template(MESSAGES, tokenize=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"vocab_size": 512.0},
        {"use_cache": None, "tokenizer_class": None},
        {"hidden_size": 65, "num_attention_heads": 4},
        {"model_type": "our_own", "rope_scaling": {"rope_type": "llama3", "factor": 8}},
        {"model_type": "our_own", "auto_map": {"AutoConfig": "our_code.Config"}},
    ],
    ids=str,
)
def test_what_config_json_says_of_the_model_is_not_the_tokenizers_affair(tmp_path, fields):
    write_json(write_backend(tmp_path, byte_level()) / "config.json", {"model_type": "llama"} | fields)
    (tmp_path / "vocab.json").write_text("unread, beside a tokenizer.json")
    assert Tokenizer(tmp_path).encode(TEXTS[0]) == byte_level().encode(TEXTS[0]).ids


def test_config_json_may_name_the_class(tmp_path):
    write_backend(tmp_path, byte_level()).joinpath("tokenizer_config.json").unlink()
    for config in ({"model_type": "qwen2"}, {"model_type": "our_own", "tokenizer_class": "Qwen2Tokenizer"}):
        write_json(tmp_path / "config.json", config)
        tokenizer = Tokenizer(tmp_path)
        assert tokenizer.decode(tokenizer.encode("i\u0308")) == "ï"  # that class normalises


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class"),
    [
        *[("deepseek_v3", "LlamaTokenizerFast"), ("phi3", "GPT2Tokenizer"), ("olmo3", "GPT2Tokenizer")],
        *[("gpt_oss", "PreTrainedTokenizerFast"), ("glm4_moe", "PreTrainedTokenizer")],
        *[("smollm3", "PreTrainedTokenizerFast"), ("mistral3", "TokenizersBackend")],
        ("mistral3", "LlamaTokenizerFast"),
    ],
)
def test_tokenizer_json_counts_whatever_class_a_recent_model_names(tmp_path, model_type, tokenizer_class):
    backend = byte_level()  # with a way to cut words that none of those classes has
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("e", "isolated"), backend.pre_tokenizer]
    )
    write_backend(tmp_path, backend, tokenizer_class=tokenizer_class)
    write_json(
        tmp_path / "config.json", {"model_type": model_type, "auto_map": {"AutoConfig": "code.Config"}}
    )
    tokenizer = Tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == backend.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_kimis_tiktoken_file_loads_without_its_code(tmp_path):
    words = ["bc", "ab", "abcd", "12", "123", "34", "aB", "'s", "it", "it's"]
    words = [*(word.encode() for word in words), b"\xe4\xbd", "你".encode(), "a你".encode(), " 你".encode()]
    tokenizer, first = Tokenizer(write_tiktoken(tmp_path, words)), 256 + len(words)
    pieces = {
        "abc": ["a", "bc"],  # the lower rank merges first
        "abcd": ["abcd"],  # a whole word needs no way there
        "1234 aB": ["123", "4", " ", "a", "B"],
        "it's": ["it's"],
        "a你 你": ["a", "你", " ", "你"],
    }
    for text, expected in pieces.items():
        assert [tokenizer.decode([token]) for token in tokenizer.encode(text)] == expected
    assert tokenizer.encode("[EOS]<|tool_call_begin|>") == [tokenizer.eos_token_id, first + 5]
    assert tokenizer.decode(range(first, first + 6), skip_special_tokens=True) == "<|tool_call_begin|>"


@pytest.mark.parametrize("lists_specials", [True, False])
@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer"}])
@pytest.mark.parametrize("model_type", ["mistral", "mistral3"])
def test_tekken_json_alone_loads(tmp_path, lists_specials, settings, model_type):
    write_json(write_tekken(tmp_path, lists_specials) / "config.json", {"model_type": model_type})
    if settings:
        write_json(tmp_path / "tokenizer_config.json", settings)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("[INST]hi the你!") == [BOS, INST, 276, 279, 281, 20 + ord("!")]
    assert (tokenizer.eos_token_id, tokenizer.num_ids, tokenizer.special_ids) == (EOS, 300, set(range(20)))
    assert tokenizer.render_chat(MESSAGES) == "<s>[INST] hi</s>"
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", None), ("llama", LLAMA), ("mistral", LLAMA), ("mistral", LLAMA | {"add_bos_token": False})],
)
def test_tokenizer_model_alone_gives_the_ids_of_sentencepiece(tmp_path, model_type, settings):
    write_json(write_sentencepiece_model(tmp_path) / "config.json", {"model_type": model_type})
    if settings:
        write_json(tmp_path / "tokenizer_config.json", settings)
    tokenizer, reference = Tokenizer(tmp_path), SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in (TEXTS[0], TEXTS[3]):
        assert tokenizer.encode(text) == reference.encode(text, add_bos=(settings or LLAMA)["add_bos_token"])
    assert tokenizer.eos_token_id == EOS


def test_a_template_is_found_wherever_it_is_kept(tmp_path):
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools[0].type }}"},
    ]
    tokenizer = Tokenizer(write_backend(tmp_path, byte_level(), chat_template=named))
    assert tokenizer.render_chat(MESSAGES) == "plain"
    assert tokenizer.render_chat(MESSAGES, tools=[{"type": "function"}]) == "function"
    write_json(tmp_path / "chat_template.json", {"chat_template": "of the processor"})
    assert Tokenizer(tmp_path).render_chat(MESSAGES) == "plain"
    write_backend(tmp_path, byte_level(), chat_template=None)
    assert Tokenizer(tmp_path).render_chat(MESSAGES) == "of the processor"
    (tmp_path / "chat_template.jinja").write_text("é\r\nof its own", encoding="utf-8-sig")
    assert Tokenizer(tmp_path).render_chat(MESSAGES) == "é\nof its own"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_load(tmp_path, encoding):
    write_backend(tmp_path, byte_level(), chat_template="é")
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), encoding=encoding)
    assert Tokenizer(tmp_path).render_chat(MESSAGES) == "é"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer_config.json": json.dumps(LLAMA)}, "holds no tokenizer"),
        ({"vocab.json": '{"a": 0}'}, "needs merges.txt"),
        ({"tokenizer.json": "{}", "tokenizer_config.json": "{,}"}, "tokenizer_config.json is not valid JSON"),
        ({"tiktoken.model": "YQ== 0"}, "never run.*Put a tokenizer.json"),
        (
            {"tiktoken.model": "version 1", "tokenizer_config.json": json.dumps(KIMI)},
            "tiktoken.model is damaged",
        ),
        ({"tekken.json": "[]"}, "tekken.json must hold a JSON object"),
        ({"tokenizer.json": "version https://git-lfs"}, "tokenizer.json is not valid JSON"),
        ({"tokenizer.model": "version https://git-lfs"}, "Cannot load a tokenizer"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, files, cause):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        Tokenizer(tmp_path)


def test_chat_renders_the_template(llm):
    messages = [{"role": "user", "content": "Hi"}]
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    first, second = llm.chat([messages, messages], greedy(4), use_tqdm=False)
    assert first.prompt == text
    assert first.outputs == second.outputs == generate(llm, text, greedy(4))[0].outputs


def test_a_template_cannot_leave_its_sandbox_or_be_replaced(tmp_path):
    template = "{{ messages[0].content.__class__.__mro__ }}"
    tokenizer = Tokenizer(write_backend(tmp_path, byte_level(), chat_template=template))
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(InvalidRequestError, match="unsafe"):
        tokenizer.render_chat(messages)
    with pytest.raises(InvalidRequestError, match="may not set"):
        tokenizer.render_chat(messages, chat_template_kwargs={"chat_template": "x"})


@pytest.mark.parametrize("kind", KINDS)
def test_the_limit_on_tokens_is_exact(kind):
    tokenizer = tokenizer_of(kind)
    for text in ("hi", "[INST]" * 12_000 + "the world 你好" * 100):  # the second is counted in chunks first
        token_ids = tokenizer.encode(text)
        assert tokenizer.encode(text, max_tokens=len(token_ids)) == token_ids
        with pytest.raises(
            ContextLengthError, match=f"context length is {len(token_ids) - 1} tokens"
        ) as caught:
            tokenizer.encode(text, max_tokens=len(token_ids) - 1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.field) == (ContextLengthError, str(caught.value), "prompt")
    assert "max_model_len" in str(copy)


@pytest.mark.parametrize("unit", ["hi the world ", "x", "你好", " "])
def test_a_huge_prompt_is_refused_after_a_small_part(monkeypatch, unit):
    tokenizer, lengths = tokenizer_of("byte_level"), []
    encode = tokenizer._encode
    monkeypatch.setattr(
        tokenizer, "_encode", lambda text, add: lengths.append(len(text)) or encode(text, add)
    )
    with pytest.raises(ContextLengthError, match="maximum context length is 16384 tokens"):
        tokenizer.encode(unit * (4_000_000 // len(unit.encode())), max_tokens=16384)
    assert sum(lengths) < 140_000 and max(lengths) < 40_000


@pytest.mark.parametrize(
    "text",
    ["\0" * 200_000 + "hi", "=" * 199_800, "<turn>" + " " * 200_000 + "hi"],
    ids=["deleted", "long", "eaten"],
)
def test_a_long_text_of_few_tokens_is_accepted(tmp_path, text):
    backend = byte_level()
    backend.normalizer = normalizers.Replace("\0", "")
    backend.add_tokens(["=" * 999, AddedToken("<turn>", rstrip=True, normalized=False)])
    tokenizer = Tokenizer(write_backend(tmp_path, backend))
    token_ids = tokenizer.encode(text)
    assert len(token_ids) <= 200
    assert tokenizer.encode(text, max_tokens=len(token_ids)) == token_ids
