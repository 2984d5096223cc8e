"""The models' own chat templates, as the trl package collects them: what one writes, we read back."""

import dataclasses
import importlib.metadata
import json
import re

import pytest

from pagejax import CompletionOutput, SamplingParams
from pagejax.runtime.text.chat import Chat, ChatFormat
from pagejax.runtime.text.chat_settings import ChatSettings
from pagejax.runtime.text.tokenizer import Tokenizer

# By template: the parsers that `auto` must find, where the prompt leaves the thought, and what ends a turn.
TEMPLATES = {
    "qwen2_5": ("hermes", None, "over", "<|im_end|>"),
    "qwen3": ("hermes", "qwen3", "offered", "<|im_end|>"),
    "qwen3_thinking_2507": ("hermes", "qwen3", "inside", "<|im_end|>"),
    "qwen3_coder": ("qwen3_coder", None, "over", "<|im_end|>"),
    "qwen3_5_think": ("qwen3_xml", "qwen3", "inside", "<|im_end|>"),
    "qwen3_6": ("qwen3_xml", "qwen3", "inside", "<|im_end|>"),
    "llama3_1": ("llama3_json", None, "over", "<|eot_id|>"),
    "deepseekv3_v4": ("deepseek_v3", None, "over", "<｜end▁of▁sentence｜>"),
    "deepseekv3_v2": ("deepseek_v3", "deepseek_r1", "offered", "<｜end▁of▁sentence｜>"),
    "deepseekv3_v6": ("deepseek_v31", "deepseek_v3", "inside", "<｜end▁of▁sentence｜>"),
    "glm4moe": ("glm45", "glm45", "offered", "<|observation|>"),
    "glm4_7": ("glm47", "glm47", "inside", "<|observation|>"),
    "gemma4_v10": ("gemma4", "gemma4", "offered", "<|tool_response>"),
    "gptoss": ("openai", "openai_gptoss", "offered", "<|call|>"),
    "mistral_medium_3_5": ("mistral", "mistral", "offered", "<|im_end|>"),
    "olmo3_instruct": ("olmo3", None, "over", "<|im_end|>"),
}
ARGUMENTS = {"code": "12", "days": 3, "places": [{"name": 'a "b"\n', "near": True, "zone": None}]}
TYPES = {"code": {"type": "string"}, "days": {"type": "integer"}, "places": {"type": "array"}}
TOOLS = [
    {"type": "function", "function": {"name": "plan", "parameters": {"type": "object", "properties": TYPES}}}
]
CALL = {"id": "call_0123456789abcdef", "function": {"name": "plan", "arguments": json.dumps(ARGUMENTS)}}
QUESTION = {"role": "user", "content": "QUESTION"}


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


def chats_of(tokenizer, name):
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return ChatFormat(tokenizer, name, ChatSettings(chat_template=path.read_text(), reasoning_parser="auto"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_that_the_template_writes_is_read_back(tokenizer, name):
    calls, thought, start, end = TEMPLATES[name]
    chats = chats_of(tokenizer, name)
    assert calls in chats.tool_format.names
    assert thought in chats.thought_format.names if thought else chats.thought_format is None

    def prepare(*messages):
        return chats.prepare(Chat(messages=messages, tools=TOOLS, reasoning_effort="high"), None)

    prompt = prepare(QUESTION)
    assert prompt.thought_start == start and "places" in prompt.text
    turn = {"role": "assistant", "content": None, "reasoning": "THOUGHT", "tool_calls": [CALL]}
    whole = prepare(QUESTION, turn, {"role": "tool", "tool_call_id": CALL["id"], "content": "RESULT"}).text
    assert "RESULT" in whole
    if name == "deepseekv3_v6":  # it shows no earlier thought
        whole = whole.replace("<｜Assistant｜></think>", "<｜Assistant｜><think></think>", 1)
    assert whole.startswith(prompt.text)
    sample = CompletionOutput(0, whole[len(prompt.text) :].partition(end)[0], [], None, None, "stop", None)
    prompt.bind(SamplingParams()).read_whole(sample)
    assert [(call.name, json.loads(call.arguments)) for call in sample.tool_calls] == [("plan", ARGUMENTS)]
    assert sample.content == ""
    assert sample.reasoning == ("THOUGHT" if thought and "deepseek" not in name else None)


@pytest.mark.parametrize("name", ["deepseekv3_v3", "deepseek_r1_distill", "olmo3_think"])
def test_a_template_that_would_drop_earlier_calls_gets_them_as_text(tokenizer, name):
    chats, turn = (
        chats_of(tokenizer, name),
        {"role": "assistant", "content": "PREAMBLE", "tool_calls": [CALL] * 2},
    )
    messages = [QUESTION, turn, {"role": "tool", "tool_call_id": CALL["id"], "content": "RESULT"}]
    prompt = chats.prepare(Chat(messages=messages, tools=TOOLS), None)
    before, _, after = prompt.text.partition("PREAMBLE")
    assert "places" in before and "not currently have access" not in before and "RESULT" in after
    written = re.split("<｜end▁of▁sentence｜>|<\\|im_end\\|>", after)[0]
    sample = CompletionOutput(0, written, [], None, None, "stop", None)
    dataclasses.replace(prompt, thought_start="over").bind(SamplingParams()).read_whole(sample)
    assert [(call.name, json.loads(call.arguments)) for call in sample.tool_calls] == [
        ("plan", ARGUMENTS)
    ] * 2
