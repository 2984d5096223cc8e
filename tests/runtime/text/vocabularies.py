"""Small tokenizers of each kind that the families use, in the files that they are published as."""

import base64
import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.text.tokenizer import Tokenizer
from tests.support.tiny import write_json

CORPUS = [
    "hi there, a naïve café serves the world's tea",
    'Hello world {"name": "a", "n": 12} yes no',
    "你好 世界 你们 好的 привет мир   and    blanks \ufffd \ufffd",
] * 4
SPECIALS = ["<unk>", "<s>", "</s>", "[INST]"]  # ids 0 to 3 of every kind
UNK, BOS, EOS, INST = range(4)
TEKKEN_PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"


def byte_level(bos=False):
    """GPT-2, Qwen, and with `bos` Llama 3. Some tokens hold parts of characters."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_tokens(["<think>", "<|用户|>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return backend


def byte_fallback(style):
    """SentencePiece as tokenizer.json has it. Llama 2 and Mistral start a text with a space, in two ways."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"], "▁▁"]
    merges = [*map(tuple, learned["merges"]), ("▁", "▁")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    if style == "mistral":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prepend = [normalizers.Prepend("▁")] if style == "llama2" else []
        backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps if style == "gemma" else [*steps, decoders.Strip(" ", 1, 0)])
    return backend


def word_marking(decoder):
    """Kinds that none of the families has, but that a model of one's own may bring."""
    pieces = [*SPECIALS, "▁a", "▁", "▁▁", "b", "c</w>", "##d", "."]
    backend = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.add_special_tokens(SPECIALS)
    backend.decoder = decoder
    return backend


def write_backend(folder, backend, **settings):
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", defaults | settings)
    return folder


def write_tekken(folder, lists_specials=True):
    """Twenty special tokens, the bytes, from 276 on a few words, and tokens that its size of 300 cuts off."""
    words = [b"hi", b" t", b"he", b" the", b"\xe4\xbd", "你".encode(), b" \xe4"]
    tokens = [bytes([byte]) for byte in range(256)] + words
    tokens += [bytes([first, second]) for first in b"jkqvwxyz" for second in b"jkqvwxyz"]
    config = {"pattern": TEKKEN_PATTERN, "default_vocab_size": 300, "default_num_special_tokens": 20}
    vocab = [{"rank": i, "token_bytes": base64.b64encode(token).decode()} for i, token in enumerate(tokens)]
    specials = [{"rank": i, "token_str": text, "is_control": True} for i, text in enumerate(SPECIALS)]
    tekken = {"config": config | {"version": "v7" if lists_specials else "v3"}, "vocab": vocab}
    write_json(folder / "tekken.json", tekken | ({"special_tokens": specials} if lists_specials else {}))
    return folder


def write_tiktoken(folder, words):
    """As Kimi K2 is published: the bytes and then these words, and code that must not run."""
    tokens = [*(bytes([byte]) for byte in range(256)), *words]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('The code of a model was run.')")
    named = {0: ("[BOS]", True), 1: ("[EOS]", True), 5: ("<|tool_call_begin|>", False)}
    added = {len(tokens) + i: {"content": text, "special": flag} for i, (text, flag) in named.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    write_json(folder / "tokenizer_config.json", settings | {"added_tokens_decoder": added, "auto_map": code})
    write_json(folder / "config.json", {"model_type": "kimi_k2"})
    return folder


def write_sentencepiece_model(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        control_symbols=["[INST]"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder


_WRITERS = {
    "byte_level": lambda folder: write_backend(folder, byte_level()),
    "llama2": lambda folder: write_backend(folder, byte_fallback("llama2")),
    "mistral": lambda folder: write_backend(folder, byte_fallback("mistral")),
    "gemma": lambda folder: write_backend(folder, byte_fallback("gemma")),
    "tekken": write_tekken,
    "tokenizer.model": write_sentencepiece_model,
    "metaspace": lambda folder: write_backend(folder, word_marking(decoders.Metaspace())),
    "wordpiece": lambda folder: write_backend(folder, word_marking(decoders.WordPiece())),
    "word_ends": lambda folder: write_backend(folder, word_marking(decoders.BPEDecoder())),
}
ALL_KINDS = list(_WRITERS)
KINDS = ALL_KINDS[:6]  # those of the families, which can spell any bytes


@functools.cache
def tokenizer_of(kind):
    with tempfile.TemporaryDirectory() as folder:
        return Tokenizer(_WRITERS[kind](Path(folder)))


@functools.cache
def byte_ids(kind):
    """For each byte the lowest id that spells it, found from the names of the tokens."""
    if kind == "tekken":
        return list(range(20, 276))
    token_to_id = tokenizer_of(kind).backend.token_to_id
    if kind != "byte_level":
        return [token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    return [token_to_id(chr(byte) if chr(byte) in alphabet else next(stand_ins)) for byte in range(256)]


def spell(kind, text):
    """Ids for a text or for bytes, one a byte."""
    return [byte_ids(kind)[byte] for byte in (text.encode() if isinstance(text, str) else text)]


@functools.cache
def compiler_of(kind):
    return GrammarCompiler(tokenizer_of(kind), tokenizer_of(kind).num_ids, [EOS])


def accepts(constraint, text):
    grammar = compiler_of("byte_level").compile(constraint)
    return all(grammar.advance(token) is None for token in spell("byte_level", text)) and grammar.is_complete


def allowed_ids(grammar, vocab_size):
    mask = np.zeros((2, -(-vocab_size // 32)), np.int32)
    grammar.fill_mask(mask, 1)
    assert not mask[0].any()
    return np.flatnonzero(np.unpackbits(mask[1].view(np.uint8), bitorder="little")[:vocab_size]).tolist()
