"""Translates a body's content blocks and tools into a `Chat`."""

import base64
import json
from collections.abc import Sequence

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.anthropic.schemas import CountTokensRequest, Tool
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.text.chat import Chat
from pagejax.runtime.text.conversation import text_parts, with_one_system_turn

_SIGNATURE = "pagejax:"
_BILLING = "x-anthropic-billing-header"  # differs in each request, and so would defeat the prefix cache


def signature(hidden_thought: str) -> str:
    """Clients send it back as it is, so it carries a thought that they are not shown. It is no secret."""
    return _SIGNATURE + base64.b64encode(hidden_thought.encode()).decode()


def as_chat(body: CountTokensRequest) -> Chat:
    turns: list[Json] = []
    _add(turns, "system", body.system, "system")
    for index, message in enumerate(body.messages):
        _add(turns, message.role, message.content, f"messages[{index}].content")
    if not turns:
        raise InvalidRequestError("messages holds no content.", "messages")
    choice, thinking = body.tool_choice, body.thinking
    switches = {"enable_thinking": True, "thinking": True} if thinking and thinking.type != "disabled" else {}
    last = turns[-1]
    return Chat(
        messages=with_one_system_turn([*turns]),
        tools=list(map(_tool, body.tools)),
        tool_choice={"function": {"name": choice.name}}
        if choice.name
        else choice.type.replace("any", "required"),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort="none" if thinking and not switches else body.output_config.effort,
        splits_reasoning=True,
        continue_final_message=last["role"] == "assistant"
        and any(last["content"])
        and "tool_calls" not in last,
        chat_template_kwargs=switches | (body.chat_template_kwargs or {}),
    )


def _tool(tool: Tool) -> Json:
    examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) or None
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    return {"function": function | {"strict": tool.strict}}


def _add(turns: list[Json], role: str, blocks: Sequence[Json], field: str) -> None:
    """Messages of one role in a row are one turn, and each tool's result is a turn of its own."""

    def turn() -> Json:
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        return turns[-1]

    for index, block in enumerate(blocks):
        try:
            match role, block:
                case _, {"type": "text", "text": str(text)}:
                    if role != "system" or not text.startswith(_BILLING):
                        turn()["content"].append(text)
                case "assistant", {"type": "thinking", "thinking": str(text)}:
                    turn()["reasoning"] = turn().get("reasoning", "") + (
                        text or _hidden(block.get("signature"))
                    )
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # only the model that wrote it can read it
                case "assistant", {
                    "type": "tool_use",
                    "id": str(call_id),
                    "name": str(name),
                    "input": dict(),
                }:
                    call = {"id": call_id, "function": {"name": name, "arguments": block["input"]}}
                    turn().setdefault("tool_calls", []).append(call)
                case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                    text = "Error: " * bool(block.get("is_error")) + "\n".join(
                        text_parts(block.get("content") or "")
                    )
                    turns.append({"role": "tool", "tool_call_id": call_id, "content": text})
                case _:
                    raise ValueError(
                        "pagejax takes text blocks, an assistant's thinking and tool_use, and a user's "
                        f"tool_result, each with its fields; its type is {block.get('type')!r:.60}"
                    )
        except ValueError as error:
            raise InvalidRequestError(f"{field}[{index}] is invalid: {error}.", f"{field}[{index}]") from None


def _hidden(given: object) -> str:
    is_ours = isinstance(given, str) and given.startswith(_SIGNATURE)
    return base64.b64decode(str(given).removeprefix(_SIGNATURE)).decode() if is_ours else ""
