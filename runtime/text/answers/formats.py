"""How each family writes thoughts and tool calls. The reader and the grammar follow these descriptions.

Their `names` are vLLM's. A chat template that holds all of a format's `signs` asks for that format.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypeVar


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThoughtFormat:
    """A thought stands at the start of a message, between `opener` and `closer`."""

    names: tuple[str, ...]
    signs: tuple[str, ...]
    opener: str
    closer: str
    # Where an answer is several messages, `closer` ends any of them, and one of these starts the user's.
    leads: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are `before`, then `head`, arguments and `tail` for each with `between` between, then `after`.

    The reader is loose about blanks, and about what follows the arguments.
    """

    names: tuple[str, ...]
    signs: tuple[str, ...]
    arguments: Literal[
        "object",  # {"name": ..., `pair`: {...}}
        "json",
        "tags",  # a `pair` for each, in which a string has no quotes
        "gemma",  # like JSON, with bare keys and `GEMMA_QUOTE`
        "python",
    ]
    before: str = ""
    head: str
    pair: str = ""
    tail: str = ""
    between: str | None = ""  # None: one call a turn
    after: str = ""
    openers: tuple[str, ...] = ()  # what starts a call amid text; with none, only a message's start does
    head_pattern: str | None = None  # to read, where models write more than `head`
    call_id: str | None = None  # the only ids that the template or the model takes for earlier calls


GEMMA_QUOTE = '<|"|>'

THINK = ThoughtFormat(
    names=("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "olmo3", "qwen3"),
    signs=("think>",),
    opener="<think>",
    closer="</think>",
)
THOUGHT_FORMATS = (
    ThoughtFormat(
        names=("openai_gptoss",),
        signs=("<|channel|>analysis",),
        opener="<|channel|>analysis<|message|>",
        closer="<|end|><|start|>assistant",
        leads=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    ThoughtFormat(names=("gemma4",), signs=("<channel|>",), opener="<|channel>thought", closer="<channel|>"),
    ThoughtFormat(names=("mistral",), signs=("[THINK]",), opener="[THINK]", closer="[/THINK]"),
    THINK,
)

_TOOL_CALL = ("<tool_call>",)
_DEEPSEEK = ToolFormat(
    names=("deepseek_v31",),
    signs=("<｜tool▁call▁begin｜>",),
    arguments="json",
    before="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    after="<｜tool▁calls▁end｜>",
    openers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
)
_GLM = ToolFormat(
    names=("glm45", "glm47"),
    signs=("<arg_key>",),
    arguments="tags",
    head="<tool_call>$name",
    pair="\n<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>",
    tail="\n</tool_call>",
    between="\n",
    openers=_TOOL_CALL,
)
TOOL_FORMATS = (  # where the signs of two fit, the first counts
    ToolFormat(
        names=("qwen3_coder", "qwen3_xml"),
        signs=("<function=", "<parameter="),
        arguments="tags",
        head="<tool_call>\n<function=$name>",
        pair="\n<parameter=$key>\n$value\n</parameter>",
        tail="\n</function>\n</tool_call>",
        between="\n",
        openers=_TOOL_CALL,
    ),
    dataclasses.replace(
        _GLM,
        signs=("</arg_key><arg_value>",),
        pair="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
        tail="</tool_call>",
        between="",
    ),
    _GLM,
    ToolFormat(
        names=("hermes", "qwen3_json"),
        signs=("<tool_call>", '"arguments'),
        arguments="object",
        head="<tool_call>\n",
        pair="arguments",
        tail="\n</tool_call>",
        between="\n",
        openers=_TOOL_CALL,
    ),
    ToolFormat(
        names=("llama3_json", "llama4_json"),
        signs=("<|start_header_id|>", '"parameters'),
        arguments="object",
        head="",
        pair="parameters",
        between=None,
        head_pattern=r"(?:<\|python_tag\|>\s*)?(?=\{)",
    ),
    ToolFormat(
        names=("mistral",),
        signs=("[TOOL_CALLS]", "[ARGS]"),
        arguments="json",
        head="[TOOL_CALLS]$name[ARGS]",
        openers=("[TOOL_CALLS]",),
        head_pattern=r"\[TOOL_CALLS\]\s*$name(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{))",
        call_id="{index:09d}",
    ),
    ToolFormat(
        names=("mistral",),
        signs=("[TOOL_CALLS]",),
        arguments="object",
        before="[TOOL_CALLS][",
        head="",
        pair="arguments",
        between=", ",
        after="]",
        openers=("[TOOL_CALLS]",),
        call_id="{index:09d}",
    ),
    dataclasses.replace(
        _DEEPSEEK,
        names=("deepseek_v3",),
        signs=(*_DEEPSEEK.signs, "```json"),
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    _DEEPSEEK,
    ToolFormat(
        names=("kimi_k2",),
        signs=("<|tool_calls_section_begin|>",),
        arguments="json",
        before="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        after="<|tool_calls_section_end|>",
        openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        call_id="functions.{name}:{index}",
    ),
    ToolFormat(
        names=("gemma4",),
        signs=("<|tool_call>call:",),
        arguments="gemma",
        head="<|tool_call>call:$name",
        pair=GEMMA_QUOTE,
        tail="<tool_call|>",
        openers=("<|tool_call>",),
    ),
    ToolFormat(
        names=("openai",),
        signs=("<|channel|>commentary",),
        arguments="json",
        head="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
        between=None,
        head_pattern=r"(?:<\|channel\|>\w+\s+)?to=functions\.$name(?=[\s<])[^{]{0,80}?<\|message\|>",
    ),
    ToolFormat(
        names=("olmo3",),
        signs=("<function_calls>",),
        arguments="python",
        before="<function_calls>",
        head="$name",
        between="\n",
        after="</function_calls>",
        openers=("<function_calls>",),
    ),
    # The models' own templates take no tools, so these two go with `chat_template`.
    ToolFormat(
        names=("phi4_mini_json",),
        signs=("functools[",),
        arguments="object",
        before="functools[",
        head="",
        pair="arguments",
        between=", ",
        after="]",
        openers=("functools[",),
    ),
    ToolFormat(
        names=("pythonic",), signs=(), arguments="python", before="[", head="$name", between=", ", after="]"
    ),
)

Format = TypeVar("Format", bound=ThoughtFormat | ToolFormat)


def parser_names(formats: Sequence[Format]) -> tuple[str, ...]:
    return ("auto", *sorted({name for each in formats for name in each.names}))


def find_format(formats: Sequence[Format], name: str, template: str) -> Format | None:
    """The one of that name. The template decides for "auto", and between a name's variants."""
    candidates = [each for each in formats if name in ("auto", *each.names)]
    for each in candidates:
        if each.signs and all(sign in template for sign in each.signs):
            return each
    return None if name == "auto" else candidates[-1]
