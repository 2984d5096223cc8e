"""The schemas that programs send, through llguidance itself."""

import datetime
import decimal
import enum
import json
import math
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field

from pagejax import InvalidRequestError, StructuredOutputsParams
from pagejax.runtime.text.json_schema import enforceable
from tests.runtime.text.vocabularies import EOS, accepts, allowed_ids, compiler_of, spell, tokenizer_of

ID = "3f0c8a52-7d1e-4b6a-9c3d-2e5f7a9b1c4d"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    good: bool


class Tree(BaseModel):
    value: bool
    left: "Tree | None" = Field(None, deprecated=True)


class Leaf(BaseModel):
    op: Literal["leaf"]


class Negation(BaseModel):
    op: Literal["not"]
    of: Annotated["Leaf | Negation", Field(discriminator="op")]


class Limit(BaseModel):
    size: float = Field(math.inf, ge=0, le=math.inf)


def matching(pattern):
    return Annotated[str, Field(pattern=re.compile(pattern))]


PET = Annotated[Cat | Dog, Field(discriminator="kind")]
PYDANTIC = {  # a type, a valid value, an invalid one, and the keyword that has to be relaxed
    "int": (Annotated[int, Field(gt=0, lt=100, multiple_of=5)], 95, 100, None),
    "float": (Annotated[float, Field(ge=0, le=1)], 0.25, 1.5, None),
    "just_above_zero": (Annotated[float, Field(gt=0, le=0.5)], 0.001, 0, None),
    "just_below_minus_one": (Annotated[float, Field(ge=-1.5, lt=-1)], -1.001, -1, None),
    "long_id": (Literal[2**53 + 1, 5], 2**53 + 1, "a", "enum, with an integer beyond 2**53"),
    "infinite": (Limit, {"size": 2.5}, {"size": -1}, None),
    "int64": (Annotated[int, Field(ge=-(2**63), le=9)], -7, 10, "minimum"),
    "str": (Annotated[str, Field(min_length=2, max_length=3)], 'é\n"', "abcd", None),
    "pattern": (matching(r"^\d{3}-\w+$"), "123-a", "12-a", None),
    "lookahead": (matching(r"^(?=.*(\d|[)]))[a-z0-9]{4}\Z"), "abc1", "abc12", "pattern"),
    "backreference": (matching(r"^(a)\1$"), "aa", 1, "pattern"),
    "list": (Annotated[list[int], Field(min_length=1, max_length=2)], [1], [], None),
    "tuple": (tuple[int, str], [1, "a"], ["a", 1], None),
    "set": (set[int], [1, 2], [1, "a"], "uniqueItems"),
    "dict": (dict[str, int], {"a": 1}, {"a": "b"}, None),
    "dict_by_enum": (dict[Colour, int], {"red": 1}, {"red": "b"}, "propertyNames"),
    "enum": (Colour | None, "red", "blue", None),
    "literal": (Literal[1, "a", None], None, 2, None),
    "any": (list[Any], [{"a": [None]}], {}, None),
    "datetime": (datetime.datetime, "2020-02-29T03:04:05Z", "2020-13-01T03:04:05Z", None),
    "timedelta": (datetime.timedelta, "P1DT2H", "a day", None),
    "decimal": (decimal.Decimal, 1.5, [], None),
    "url": (pydantic.HttpUrl, "https://example.com/a?b=c", "no url", None),
    "uuid": (uuid.UUID, ID, ID[1:], None),
    "uuid4": (pydantic.UUID4, ID, ID[1:], "format 'uuid4'"),
    "path": (pathlib.Path, "/a", 1, "format 'path'"),
    "bytes": (Annotated[bytes, Field(max_length=2)], "ab", "abc", "format 'binary'"),
    "secret": (pydantic.SecretStr, "a", None, "format 'password'"),
    "tagged": (PET, {"kind": "puppy", "good": True}, {"kind": "cat", "good": True}, None),
    "tag_left_out": (PET, {"kind": "cat", "lives": 9}, {"lives": 9}, None),
    "recursive": (Tree, {"value": True, "left": {"value": False}}, {"value": True, "left": {}}, None),
    "recursive_tagged": (
        Negation,
        {"op": "not", "of": {"op": "not", "of": {"op": "leaf"}}},
        {"op": "not", "of": {"op": "not"}},
        None,
    ),
}


def fields(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def circle(back):
    return fields(False, n=INTEGER, next=back)


DEEP = ({"next": {"next": {"n": 1}}}, {"next": {"next": {"n": "a"}}})
WRITTEN = {  # in the shapes of zod, MCP servers, OpenAPI and typed clients
    "zod_optional": (fields(a={"anyOf": [{"not": {}}, STRING]}), {"a": "b"}, {"a": 1}, None),
    "zod_record": ({"propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}, {"a": "b"}, None),
    "zod_reuse": (
        fields(a=INTEGER, b={"$ref": "#/properties/a"}),
        {"a": 1, "b": 2},
        {"a": 1, "b": "c"},
        None,
    ),
    "zod_tuple": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [STRING, INTEGER]},
        ["a", 1],
        [1, 1],
        None,
    ),
    "zod_email": (
        STRING | {"pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"},
        "a@b.cd",
        "a.b",
        "pattern",
    ),
    "zod_any_character": (STRING | {"pattern": "^[^]*$"}, "a\n", 1, "pattern"),
    "zod_named_group": (STRING | {"pattern": r"^(?<a>\p{L})\k<a>\cJ$"}, "aa\n", 1, "pattern"),
    "type_any": (fields(a={"type": "any"}), {"a": [1]}, {}, None),
    "id_that_is_no_uri": (INTEGER | {"$id": "My type"}, 1, "a", None),
    "many_optional_properties": (
        fields(False, **{f"p{i}": INTEGER for i in range(1000)}),
        {"p0": 1, "p999": 2},
        [],
        None,
    ),
    "unknown_draft": (INTEGER | {"$schema": "http://json-schema.org/schema#"}, 1, "a", None),
    "unset_fields": (STRING | {"enum": None, "minLength": None, "maxLength": 2.0}, "ab", "abc", None),
    "number_format": (
        fields(a=INTEGER | {"format": "int32"}, b={"uniqueItems": False}),
        {"a": 1, "b": 1},
        {},
        None,
    ),
    "generic_name": (
        {"$ref": "#/definitions/Page<a b>", "definitions": {"Page<a b>": INTEGER}},
        1,
        "a",
        None,
    ),
    "components": (
        {"$ref": "#/components/A", "components": {"A": STRING | {"format": "byte"}}},
        "a",
        1,
        "format 'byte' at '#/components/A'",
    ),
    "keywords_as_names": (
        fields(**{"not": STRING, "default": STRING, "if": {"const": {"default": None}}}),
        {"not": "a", "default": "b", "if": {"default": None}},
        {"not": "a", "default": 1, "if": {"default": None}},
        None,
    ),
    "distinct_one_of": ({"oneOf": [STRING, INTEGER]}, 1, None, None),
    "overlapping_one_of": (
        fields(
            a={"oneOf": [STRING, INTEGER]},
            b={"oneOf": [{"type": "number"}, INTEGER]},
            c={"oneOf": [STRING, INTEGER]},
        ),
        {"a": 1, "b": 1.5, "c": 1},
        {"a": 1, "b": "x", "c": 1},
        "oneOf, whose branches may overlap, at '#/properties/b'",
    ),
    "conditional": (
        fields(a=INTEGER) | {"if": fields(a={"const": 1}), "then": fields(b=STRING)},
        {"a": 2},
        {"a": "b"},
        "if at '#'; then",
    ),
    "some_property": (
        fields(False, a=INTEGER, b=INTEGER) | {"minProperties": 1},
        {"b": 1},
        {"b": "c"},
        "minProperties",
    ),
    "key_patterns": (
        fields(n=INTEGER) | {"patternProperties": {"a": STRING, "b": STRING}, "additionalProperties": False},
        {"n": 1, "a": "x"},
        {"n": "x"},
        "patternProperties",
    ),
    "typed_circle": (circle({"$ref": "#", "type": "object", "nullable": True}), *DEEP, None),
    "narrowed_circle": (
        circle({"$ref": "#", "maxProperties": 5}),
        *DEEP,
        "maxProperties, beside a recursive $ref, at '#/properties/next'",
    ),
    "extended_circle": (circle({"allOf": [{"$ref": "#"}, {"maxProperties": 5}]}), *DEEP, "allOf"),
}


def check(schema, valid, invalid, relaxed):
    before = json.dumps(schema)
    assert accepts(StructuredOutputsParams(json=schema), json.dumps(valid, ensure_ascii=False))
    assert not accepts(StructuredOutputsParams(json=schema), json.dumps(invalid, ensure_ascii=False))
    strict = StructuredOutputsParams(json=schema, strict=True)
    if relaxed:
        with pytest.raises(InvalidRequestError, match=f"cannot be enforced: {re.escape(relaxed)}"):
            compiler_of("byte_level").compile(strict)
    else:
        assert accepts(strict, json.dumps(valid, ensure_ascii=False))
    assert json.dumps(schema) == before


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_schemas(name):
    kind, valid, invalid, relaxed = PYDANTIC[name]
    model = pydantic.create_model("Model", x=(kind, ...))
    model.model_validate_json(json.dumps({"x": valid}))
    with pytest.raises(pydantic.ValidationError):
        model.model_validate_json(json.dumps({"x": invalid}))
    check(model.model_json_schema(), {"x": valid}, {"x": invalid}, relaxed)


@pytest.mark.parametrize("name", WRITTEN)
def test_schemas_of_other_libraries(name):
    check(*WRITTEN[name])


@pytest.mark.parametrize(
    "name", ["int", "float", "str", "tuple", "enum", "uuid", "tagged", "recursive_tagged"]
)
def test_whatever_the_masks_allow_pydantic_accepts(name):
    adapter, rng = pydantic.TypeAdapter(PYDANTIC[name][0]), random.Random(name)
    constraint = StructuredOutputsParams(json=adapter.json_schema(), strict=True)
    enders = [*spell("byte_level", '"}],'), EOS]
    for _ in range(10):
        grammar, token_ids = compiler_of("byte_level").compile(constraint), []
        while EOS not in token_ids:
            allowed = allowed_ids(grammar, tokenizer_of("byte_level").num_ids)
            token_ids.append(rng.choices(allowed, np.where(np.isin(allowed, enders), 200, 1))[0])
            assert grammar.advance(token_ids[-1]) is None
        adapter.validate_json(tokenizer_of("byte_level").decode(token_ids[:-1]))


def test_one_warning_names_all_that_is_relaxed(caplog):
    schema = fields(
        **{"a\nFORGED": {"uniqueItems": True}, "b": {"uniqueItems": True}, "c": {"format": "x\ny"}}
    )
    for _ in range(3):
        enforceable(schema, strict=False, field="tools")
    enforceable(fields(warned_of=STRING), strict=False, field="tools")
    (message,) = caplog.messages
    assert r"uniqueItems at '#/properties/a\nFORGED' and 1 more; format 'x\ny' at '#/properties/c'" in message
    assert "\n" not in message


def test_a_schema_may_set_its_own_spacing_but_not_escape_strict():
    schema = fields(a=INTEGER)
    spaced = schema | {"x-guidance": {"whitespace_flexible": True}}
    assert not accepts(StructuredOutputsParams(json=schema), '{\n"a": 1}')
    assert accepts(StructuredOutputsParams(json=spaced), '{\n"a": 1}')
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        enforceable({"uniqueItems": True, "x-guidance": {"lenient": True}}, strict=True, field="tools")


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "("},
        {"minLength": "é" * 200},
        {"const": math.nan},
        {"const": object()},
        {"enum": []},
        {"$ref": "#/properties/0/x", "properties": {"0": [1]}},
        {"x-guidance": 1},
        {"multipleOf": 0.5, "minimum": "a"},
    ],
    ids=lambda schema: next(iter(schema)),
)
def test_a_broken_schema_is_refused_and_not_relaxed(schema):
    with pytest.raises(InvalidRequestError, match=r"^tools is not") as caught:
        enforceable(schema, strict=False, field="tools")
    assert caught.value.field == "tools"
