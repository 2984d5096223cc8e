"""Messages and tools in the form that a chat template reads. It is vLLM's, so that the prompts are too."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from jinja2 import nodes
from pydantic_core import from_json

from pagejax.errors import InvalidRequestError, check_text
from pagejax.runtime.text.answers.formats import ToolFormat

Json = Mapping[str, Any]

_SPEAKERS = ("system", "developer", "user", "assistant")  # any other role may bring data instead of text
# What clients leave in a message or a call for themselves, or for other servers.
_CLIENT_NOTES = ("annotations", "cache_control", "index", "parsed", "provider_specific_fields")
_TEXT_KEYS = {  # by the part's type
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "reasoning_text": "text",
    "summary_text": "text",
}


def template_messages(messages: Sequence[Json], template: str, content_format: str = "auto") -> list[Json]:
    """Keys and roles that OpenAI does not have reach the template as they are."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidRequestError("messages must be a list of {'role': ..., 'content': ...}.", "messages")
    as_parts = reads_parts(template) if content_format == "auto" else content_format == "openai"
    turns = [_turn(f"messages[{i}]", message, as_parts) for i, message in enumerate(messages)]
    if "message.thinking" in template:
        turns = list(map(_with_thinking, turns))
    if "+ tool['function']['arguments']" in template:  # DeepSeek's add them to a string
        for call in (call for turn in turns for call in turn.get("tool_calls", ()) if _is_function(call)):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if any(turn["role"] == "developer" for turn in turns) and not re.search("[\"']developer[\"']", template):
        return with_one_system_turn(turns)
    return turns


def template_tool(tool: Json, template: str) -> Json:
    """Templates print a tool as JSON, so the order of its keys and its nulls are part of the prompt."""
    description = "" if "+ tool.description" in template else None  # gpt-oss's adds it to a string
    known = {"name": None, "description": description, "parameters": None}
    return {"type": "function", "function": known | _without_nulls(tool["function"])}


def with_tools_described(turns: list[Json], tools: Sequence[Json], calls: ToolFormat) -> list[Json]:
    """For a template that writes calls but lists no tools, as DeepSeek's do."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    head = calls.head.replace("$name", "NAME").replace("$index", "0")
    example = f"{calls.before}{head}ARGUMENTS_AS_JSON{calls.tail}{calls.after}"
    text = f"## Tools\nYou can call these tools:\n{listed}\n\nWrite a call exactly like this:\n{example}"
    return with_one_system_turn([*turns, {"role": "system", "content": text}])


def with_calls_as_text(turns: Sequence[Json], calls: ToolFormat) -> list[Json]:
    """DeepSeek's first templates write calls only where content is null, which transformers never passes."""

    def as_text(turn: Json) -> Json:
        if not (functions := _functions(turn)):
            return turn
        texts = (calls.head.replace("$name", str(f["name"])) + f["arguments"] + calls.tail for f in functions)
        written = calls.before + (calls.between or "").join(texts) + calls.after
        return {**turn, "content": "".join(text_parts(turn["content"])) + written}

    return list(map(as_text, turns))


def with_functions_as_text(turns: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """OLMo 3 Think's template takes tools and calls as text in keys of its own, and drops a tool's turn."""

    def written(function: Json) -> str:
        pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in function["arguments"].items())
        return f"{function['name']}({', '.join(pairs)})"

    def as_text(turn: Json) -> Json:
        if functions := _functions(turn):
            return {**turn, "function_calls": "\n".join(map(written, functions))}
        return {**turn, "role": "environment"} if turn["role"] == "tool" else turn

    turns = list(map(as_text, turns))
    if not tools:
        return turns
    text = "Write a call of these functions as <function_calls>NAME(KEY=VALUE)</function_calls>."
    system, *others = with_one_system_turn([*turns, {"role": "system", "content": text}])
    return [{**system, "functions": json.dumps(tools, ensure_ascii=False)}, *others]


def _functions(turn: Json) -> list[Json]:
    return [call["function"] for call in turn.get("tool_calls", ()) if _is_function(call)]


def renumber_calls(turns: Sequence[Any], form: str) -> None:
    """Gives the calls of `template_messages` ids in `form`. Those of Mistral's own kind stay."""
    new_ids: dict[str, str] = {}
    indices = itertools.count()
    for turn in turns:
        for call in filter(_is_function, turn.get("tool_calls", ())):
            old, new = str(call.get("id")), form.format(name=call["function"]["name"], index=next(indices))
            is_usable = re.fullmatch(r"[A-Za-z0-9]{9}", old) and len(new) == len(old)
            call["id"] = new_ids[old] = old if is_usable else new
        if "tool_call_id" in turn:
            turn["tool_call_id"] = new_ids.get(str(turn["tool_call_id"]), turn["tool_call_id"])


def _with_thinking(turn: Json) -> Json:
    """gpt-oss's template has its own name for reasoning, and before a call takes no text beside it."""
    if "reasoning" not in turn or "thinking" in turn:
        return turn
    if "tool_calls" not in turn:
        return {**turn, "thinking": turn["reasoning"]}
    return {**turn, "thinking": _joined([turn["reasoning"], *text_parts(turn["content"])]), "content": ""}


def text_parts(content: object) -> list[str]:
    """The texts in a message's content. A ValueError says what else it holds."""
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise ValueError("give a string or a list of text parts")
    texts = []
    for part in parts:
        match part:
            case str():
                texts.append(part)
            case {"type": str(kind)} if kind in _TEXT_KEYS:
                if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
                    raise ValueError(f'a {kind} part needs a string "{_TEXT_KEYS[kind]}"')
                texts.append(text)
            case {"type": kind}:
                raise ValueError(f"pagejax takes text only, not a part of type {kind!r:.40}")
            case _:
                raise ValueError('each part must be {"type": "text", "text": ...}')
    return [check_text("its text", text) for text in texts]


def _turn(field: str, message: Json, as_parts: bool) -> Json:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"{field} must be {{'role': ..., 'content': ...}}.", field)
    given = _without_notes(message)
    role, content, calls = given["role"], given.get("content", []), given.get("tool_calls", ())
    if not isinstance(calls, list | tuple):
        raise InvalidRequestError(f"{field}.tool_calls must be a list.", f"{field}.tool_calls")
    if role == "assistant" and "refusal" in given:
        content = content or given["refusal"] or content
    reasoning = given.get("reasoning", given.get("reasoning_content")) if role == "assistant" else None
    known = {
        "role": role,
        "content": _content(f"{field}.content", role, content, as_parts),
        "tool_calls": [_call(call) for call in calls] or None,  # templates ask whether the key is there
        "reasoning": reasoning,
        "reasoning_content": reasoning,
        "tool_call_id": None if role in _SPEAKERS else given.get("tool_call_id"),
        "name": given.get("name"),
        "refusal": None,
    }
    return _without_nulls(known) | {key: value for key, value in given.items() if key not in known}


def _content(field: str, role: str, content: object, as_parts: bool) -> object:
    try:
        texts = text_parts(content)
    except ValueError as error:
        if role in _SPEAKERS or _has_media(content):
            raise InvalidRequestError(f"{field} is invalid: {error}.", field) from None
        return content
    if as_parts and role != "tool":  # even those templates take a tool's result as a string
        return [{"type": "text", "text": text} for text in texts]
    return _joined(texts)


def _has_media(content: object) -> bool:
    parts = [part for part in content if isinstance(part, Mapping)] if isinstance(content, list) else []
    return any(re.search("image|audio|video|^file$", str(part.get("type"))) for part in parts)


def _is_function(call: Any) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)


def _call(call: Any) -> Any:
    if not _is_function(call):
        return call  # a shape of the template's own
    function = call["function"]
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, TypeError):
            arguments = from_json(arguments)
    # Templates expect an object. Refusing what a model once wrote would end the conversation for good.
    function = {
        "name": function.get("name"),
        "arguments": arguments if isinstance(arguments, Mapping) else {},
    }
    return _without_notes({"id": call.get("id"), "type": "function", **call, "function": function})


def with_one_system_turn(turns: list[Json]) -> list[Json]:
    """Many templates know no developer, and want the system's turn first, and only once."""
    instructions = [turn for turn in turns if turn["role"] in ("system", "developer")]
    others = [turn for turn in turns if turn["role"] not in ("system", "developer")]
    if not instructions:
        return turns
    if len(instructions) == 1 and instructions[0] is turns[0]:
        return [{**turns[0], "role": "system"}, *others]
    texts = ("\n".join(text_parts(turn["content"])) for turn in instructions)
    return [{"role": "system", "content": _joined(list(texts), "\n\n")}, *others]


def _joined(texts: Sequence[str], separator: str = "\n") -> str:
    return separator.join(filter(None, texts))


def _without_nulls(fields: Json) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _without_notes(fields: Json) -> dict[str, Any]:
    return {key: value for key, value in _without_nulls(fields).items() if key not in _CLIENT_NOTES}


def parse_template(template: str) -> nodes.Template:
    source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)  # a tag of transformers' own
    try:
        return jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None


@functools.lru_cache(maxsize=16)
def reads_parts(template: str) -> bool:
    """Whether the template loops over a message's content, and so joins the parts in its own way."""
    try:
        tree = parse_template(template)
    except ValueError:
        return False  # rendering reports it
    aliases = []
    for assign in tree.find_all(nodes.Assign):
        aliases.append((_name(assign.target), _name(assign.node)))
        if isinstance(call := assign.node, nodes.Call) and _name(call.node) == "namespace":
            aliases += [(f"{_name(assign.target)}.{each.key}", _name(each.value)) for each in call.kwargs]
    conversations = {"messages"}
    for _ in aliases:
        conversations |= {alias for alias, value in aliases if value in conversations}

    loops = list(tree.find_all(nodes.For))
    contents = {f"{_name(loop.target)}.content" for loop in loops if _name(loop.iter) in conversations}
    names = {id(loop): contents | {"content"} for loop in loops}
    for macro in tree.find_all(nodes.Macro):
        bound = set()
        for call in (call for call in tree.find_all(nodes.Call) if _name(call.node) == macro.name):
            given = [*zip((argument.name for argument in macro.args), call.args, strict=False)]
            given += [(each.key, each.value) for each in call.kwargs]
            bound |= {parameter for parameter, value in given if _name(value) in contents}
        names |= {id(loop): contents | bound for loop in macro.find_all(nodes.For)}
    return any(_name(loop.iter) in names[id(loop)] for loop in loops)


def _name(node: nodes.Node | None) -> str:
    """`a.b` for the expressions `a.b` and `a["b"]`, and for any slice or filter of them."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            return f"{_name(node.node)}.{key}"
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _name(node.node)
    return "?"
