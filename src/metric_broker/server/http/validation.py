"""Decodes bodies and query parameters into their declared types, with errors that name the field and its value."""

import re
from typing import Any

import msgspec
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams

from metric_broker.model.errors import BadRequestError, quote_value

_PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_PHRASES = {
    r"Expected `\w+` of length (<=|>=) (\d+)": r"must have a length of \1 \2",
    r"Expected `\w+` (<=|>=|<|>) (\S+)": r"must be \1 \2",
    r"Expected `\w+` matching regex (.*)": r"must match the pattern \1",
    r"Expected `(.*?)`(, got .*)?": r"must be of type \1",
    r"Invalid enum value.*": "must be one of the values that /docs lists",
}
_WORDS = {"<=": "at most", ">=": "at least", "<": "less than", ">": "greater than", "|": "or"}
_WORDS |= {"int": "integer", "str": "string", "float": "number", "bool": "boolean"}


def decode_body(data: bytes, body_type: Any) -> Any:
    try:
        # msgspec checks UTF-8 only in the strings that it decodes, and a `Raw` field is not decoded.
        return msgspec.json.decode(data if data.isascii() else data.decode(), type=body_type)
    except msgspec.ValidationError as error:
        raise BadRequestError(_describe_validation_error(str(error), data, body_type)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequestError(str(error)) from None
    except RecursionError:
        raise BadRequestError("The body's JSON is nested too deeply") from None


def _describe_validation_error(message: str, data: bytes, body_type: Any) -> str:
    problem, _, path = message.rpartition(" - at `$") if " - at `$" in message else (message, "", "")
    path = path.rstrip("`")
    field = f"`{path.lstrip('.')}`" if path else "The body"
    for pattern, phrase in _PHRASES.items():
        if match := re.fullmatch(pattern, problem):
            requirement = " ".join(_WORDS.get(word, word) for word in match.expand(phrase).split(" "))
            if problem.startswith("Invalid enum") and (choices := _list_choices(body_type, path)):
                requirement = f"must be one of {', '.join(map(str, choices))}"
            return f"{field} {requirement}{_describe_received_value(data, path)}"
    if "unknown field" in problem and not path:
        names = ", ".join(field_info.encode_name for field_info in msgspec.structs.fields(body_type))
        return f"{problem[:200]}: this route takes {names}"
    return f"{field}: {problem[:200]}"


def _list_choices(body_type: Any, path: str) -> list[Any]:
    """Return the literal values that the type at `path` allows."""
    info = msgspec.inspect
    candidates: list[Any] = [info.type_info(body_type)]
    names, choices = {name for name, _ in _PATH_STEP.findall(path)}, list[Any]()
    while candidates:
        match candidates.pop():
            case info.LiteralType(values=values):
                choices += values
            case info.StructType(fields=fields):
                candidates += [field.type for field in fields if field.encode_name in names]
            case info.UnionType(types=types):
                candidates += types
            case info.ListType(item_type=inner) | info.Metadata(type=inner):
                candidates.append(inner)
    return choices


def _describe_received_value(data: bytes, path: str) -> str:
    if "[...]" in path:  # msgspec doesn't say which key of a mapping
        return ""
    value = msgspec.Raw(data)
    try:
        for name, index in _PATH_STEP.findall(path):
            if name:
                value = msgspec.json.decode(value, type=dict[str, msgspec.Raw])[name]
            else:
                value = msgspec.json.decode(value, type=list[msgspec.Raw])[int(index)]
    except msgspec.DecodeError, RecursionError, LookupError:  # malformed after the invalid value, or a repeated name
        return ""
    return f"; received {bytes(memoryview(value)[:80]).decode(errors='ignore')}{'…' * (len(value) > 80)}"


def check_parameter_names(parameters: QueryParams, known_names: set[str]) -> None:
    for name in parameters:
        if name not in known_names:
            expected = ", ".join(sorted(known_names)) or "none"
            raise BadRequestError(f"Unknown query parameter `{name[:100]}`: this route takes {expected}")
        if len(parameters.getlist(name)) > 1:
            raise BadRequestError(f"The query parameter `{name}` is given twice")


def parse_parameter(name: str, text: str, adapter: TypeAdapter[Any]) -> Any:
    try:
        return adapter.validate_python(text)
    except ValidationError as error:
        requirement = re.sub(r"^\w+ should", "must", error.errors()[0]["msg"])
        raise BadRequestError(f"{name} {requirement}; received {quote_value(text)}") from None
