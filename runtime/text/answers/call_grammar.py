"""The Lark grammar that forces calls in a `ToolFormat`, with arguments that satisfy their schemas."""

import json
import re
from collections.abc import Mapping, Sequence

from pagejax.errors import InvalidRequestError
from pagejax.runtime.text.answers.argument_rules import ArgumentRules
from pagejax.runtime.text.answers.formats import ToolFormat
from pagejax.runtime.text.answers.lark import Lark
from pagejax.runtime.text.answers.schema_types import Schema


def tool_grammar(
    tool_format: ToolFormat,
    schemas: Mapping[str, Schema],
    marker_ids: Mapping[str, int],
    *,
    parallel: bool,
    strict: Sequence[str] = (),
    or_schema: Schema | None = None,
    or_text: bool = False,
    lead: str = "",
) -> str:
    """For calls of the functions in `schemas`, or else for `lead` and then JSON of `or_schema` or free text.

    The schemas come from `json_schema.enforceable`. Of a function in `strict`, nothing may be relaxed.
    """
    lark = Lark(marker_ids)
    start, placeholder, rest = tool_format.head.partition("$name")
    calls = []
    for name, schema in schemas.items():
        rules = ArgumentRules(lark, tool_format, schema)
        head, numbered, end = (name * bool(placeholder) + rest).partition("$index")
        index = "/[0-9]{1,4}/" * bool(numbered)
        calls.append(f"{lark.literal(head)} {index} {lark.literal(end)} {rules.arguments(name)}")
        if rules.relaxed and name in strict:
            raise InvalidRequestError(
                f"tools (function {name}) is strict, but in this model's format this cannot be enforced: "
                f"{', '.join(sorted(rules.relaxed))}. Remove it, or turn strict off.",
                "tools",
            )
    call = f"{lark.rule(*calls)} {lark.literal(tool_format.tail)}"
    more = ""
    if parallel and tool_format.between is not None:
        more = f"({lark.literal(tool_format.between + start)} {call})*"
    first, opened = tool_format.before + start, lark.rule(f"{call} {more} {lark.literal(tool_format.after)}")

    answers = [f"{lark.literal(first)} {opened}"]
    if or_text and tool_format.openers:
        text = lark.text_without(tool_format.openers)
        answers = [f"{lark.text_and(text, first)} {opened}", lark.text_and(text, "")]
    elif or_text:
        sign = re.escape(first[:1] or "{")
        answers.append(lark.literal(lead) + (" /(?s:.*)/" if lead else rf" /\s*[^{sign}\s](?s:.*)/"))
    if or_schema is not None:
        answers.append(f"{lark.literal(lead)} {lark.rule('%json ' + json.dumps(or_schema))}")
    return lark.finish(answers)
