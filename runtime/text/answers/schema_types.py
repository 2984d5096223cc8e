"""What a JSON Schema allows at one place, for formats whose text does not say what type a value has."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]

_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas without `$ref`, `anyOf` or a list of types, of which a value must satisfy one."""
    followed: set[str] = set()  # each once, so neither a circle nor a ladder of them takes long

    def walk(schema: Any) -> Iterator[Schema]:
        if not isinstance(schema, Mapping):
            yield from [] if schema is False else [{}]
            return
        for keyword in ("$ref", "anyOf", "oneOf", "allOf", "type"):
            value, rest = schema.get(keyword), {k: v for k, v in schema.items() if k != keyword}
            if keyword == "$ref" and isinstance(value, str):
                options = [] if value in followed else [_target(value, root)]
                followed.add(value)
            elif isinstance(value, list) and (keyword != "allOf" or len(value) == 1):
                options = [{"type": each} for each in value] if keyword == "type" else value
            else:
                continue
            for option in options:
                yield from walk({**option, **rest} if isinstance(option, Mapping) else option)
            return
        yield schema

    return list(walk(schema))


def type_of_key(schema: Schema, key: str) -> set[str]:
    """The types of a key of the object that `schema` describes. None at all stands for any."""
    types: set[str] = set()
    for each in alternatives(schema, schema):
        properties = each.get("properties")
        own = properties.get(key) if isinstance(properties, Mapping) else None
        for option in alternatives(each.get("additionalProperties") if own is None else own, schema):
            if not (found := types_of(option)):
                return set()
            types |= found
    return types


def types_of(alternative: Schema) -> set[str]:
    if isinstance(kind := alternative.get("type"), str):
        return {kind}
    return {kind for value in listed_values(alternative) or () for kind in _TYPES.get(type(value), ())}


def listed_values(alternative: Schema) -> list[Any] | None:
    values = [alternative["const"]] if "const" in alternative else alternative.get("enum")
    return values if isinstance(values, list) else None


def is_of_type(value: object, types: set[str]) -> bool:
    is_whole = isinstance(value, float) and value.is_integer()
    return not types or bool(types & _TYPES.get(int if is_whole else type(value), set()))


def _target(reference: str, root: Schema) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        target = target.get(step) if isinstance(target, Mapping) else None
    return target
