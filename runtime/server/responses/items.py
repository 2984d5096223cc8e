"""Translates a body's input items and tools into a `Chat`."""

from collections.abc import Sequence
from typing import Any

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.responses.schemas import ResponsesRequest
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.text.chat import Chat
from pagejax.runtime.text.conversation import text_parts, with_one_system_turn


def as_chat(body: ResponsesRequest, turns: Sequence[Json]) -> Chat:
    if not turns:
        raise InvalidRequestError("input needs at least one message.", "input")
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    return Chat(
        messages=with_one_system_turn([*instructions, *turns]),
        tools=[{"function": tool.model_dump(exclude={"type"})} for tool in body.tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        verbosity=body.text.verbosity,
        splits_reasoning=True,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def add_items(turns: list[Json], items: Sequence[Json]) -> None:
    """A reasoning item, a message and the calls that follow are one turn of the assistant."""
    for index, item in enumerate(items):
        try:
            _add(turns, item)
        except ValueError as error:
            raise InvalidRequestError(f"input[{index}] is invalid: {error}.", f"input[{index}]") from None


def _add(turns: list[Json], item: Json) -> None:
    match {"type": "message", **{key: value for key, value in item.items() if value is not None}}:
        case {"type": "message", "role": "assistant", "content": content}:
            turn = _assistant_turn(turns)
            turn["content"] = "\n".join(filter(None, [turn["content"], "".join(text_parts(content))]))
        case {"type": "message", "role": "system" | "developer" | "user" as role, "content": content}:
            turns.append({"role": role, "content": text_parts(content)})
        case {"type": "reasoning"}:
            if text := "\n".join(text_parts(item.get("content") or item.get("summary") or [])):
                turn = _assistant_turn(turns)
                turn["reasoning"] = "\n".join(filter(None, [turn.get("reasoning"), text]))
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(text)}:
            call = {"id": call_id, "function": {"name": name, "arguments": text}}
            _assistant_turn(turns).setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            turns.append({"role": "tool", "tool_call_id": call_id, "content": text_parts(output)})
        case {"type": kind}:
            raise ValueError(
                "give a message with role and content, a reasoning item, a function_call with call_id, name "
                f"and arguments, or a function_call_output with call_id and output; its type is {kind!r:.60}"
            )


def _assistant_turn(turns: list[Json]) -> Json:
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]


def _tool_choice(choice: Any) -> Any:
    """What has none of these shapes is refused later."""
    match choice:
        case {"type": "function", "name": name}:
            return {"function": {"name": name}}
        case {"type": "allowed_tools", "tools": list(tools)}:
            return {"allowed_tools": {"mode": choice.get("mode"), "tools": list(map(_tool_choice, tools))}}
    return choice
