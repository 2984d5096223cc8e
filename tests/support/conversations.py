"""Random conversations, with the shapes and the litter that real clients send."""

TEXTS = ("Hi", "", " padded \n", "two\nlines", "é 🎉", '{"a": 1}', "{{ 1 }}", "<|im_end|>")
ARGUMENTS = ('{"b":1, "a": ["é"]}', "{}", "", "null", "[1]", "{oops", {"city": "Oslo"})
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "é"}}}


def random_chat(rng):
    """The keywords of `LLM.chat`, which are also fields of a request's body."""
    roles = [rng.choice(["system", "developer"])] * rng.choice([0, 1])
    for _ in range(rng.randint(0, 2)):
        roles += ["user", "assistant", *rng.choice([(), (), ("tool", "assistant"), ("developer",)])]
    chat = {"messages": [_message(rng, role) for role in (*roles, "user")]}
    if rng.random() < 0.4:
        chat["tools"] = [_tool(rng, name) for name in ("f", "g")[: rng.randint(1, 2)]]
        chat["tool_choice"] = rng.choice(["auto", "none"])
    return chat


def _message(rng, role):
    optional = {"name": rng.choice(["bot", None]), "cache_control": {"type": "ephemeral"}}
    if role == "tool":
        optional["tool_call_id"] = "call00001"
    if role == "assistant":
        optional |= {"provider_specific_fields": {"refusal": None}, "annotations": [], "parsed": {"a": 1}}
        optional[rng.choice(["reasoning", "reasoning_content"])] = rng.choice(["Hm.", None])
        optional["refusal"] = rng.choice(["No.", None])
        optional["tool_calls"] = rng.choice([None, [], [_call(rng)], [_call(rng), _call(rng)]])
    return _shuffled(rng, {"role": role, "content": _content(rng)} | _some(rng, optional))


def _content(rng):
    def part():
        text = rng.choice(TEXTS)
        plain = {"type": "text", "text": text}
        return rng.choice([plain, plain, text, plain | {"cache_control": {}}, plain | {"type": "input_text"}])

    return rng.choice(
        [rng.choice(TEXTS), rng.choice(TEXTS), None, [part() for _ in range(rng.randint(0, 3))]]
    )


def _call(rng):
    function = {"name": rng.choice("fg"), "arguments": rng.choice(ARGUMENTS)}
    notes = _some(rng, {"index": 0, "provider_specific_fields": {}})
    return {"id": "call00001", "type": "function", "function": function} | notes


def _tool(rng, name):
    optional = {"description": rng.choice(["Does it.", None]), "parameters": SCHEMA, "strict": False}
    function = _shuffled(rng, {"name": name} | _some(rng, optional))
    return _shuffled(rng, {"type": "function", "function": function} | _some(rng, {"cache_control": {}}))


def _some(rng, fields):
    return {key: value for key, value in fields.items() if rng.random() < 0.6}


def _shuffled(rng, fields):
    return dict(rng.sample(list(fields.items()), len(fields)))
