"""The shape that a reply must have. Clients mix OpenAI's and TGI's spellings, so both protocols take all."""

import json
from typing import Any

from handrail.core.errors import HandrailError
from handrail.core.requests import Grammar, GrammarKind
from handrail.protocols.generation.fields import Strict, check_document, convert, dump_document

_Schema = dict[str, Any]


class _NamedSchema(Strict):
    schema: _Schema
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class _TextFormat(Strict, tag="text"):
    pass


class _Regex(Strict, tag="regex"):
    value: str


class _Json(Strict, tag="json"):
    value: _Schema | str


class _JsonObject(Strict, tag="json_object"):
    value: _Schema | str | None = None  # InferenceClient moves a json_schema's schema here


class _JsonSchema(Strict, tag="json_schema"):
    json_schema: _NamedSchema | None = None  # OpenAI's spelling
    value: _Schema | str | None = None  # TGI's


Format = _TextFormat | _Regex | _Json | _JsonObject | _JsonSchema


def to_grammar(given: Format | None) -> Grammar | None:
    if given is None or isinstance(given, _TextFormat):
        return None
    if isinstance(given, _Regex):
        return Grammar(GrammarKind.REGEX, given.value)
    schema = _schema_of(given) if isinstance(given, _JsonSchema) else given.value
    return schema_grammar(_parse(schema) if isinstance(schema, str) else schema)


def schema_grammar(schema: _Schema | None) -> Grammar:
    """None: any object."""
    document = {"type": "object"} if schema is None else schema
    return Grammar(GrammarKind.JSON_SCHEMA, dump_document(document, "The schema"))


def _schema_of(given: _JsonSchema) -> _Schema | str:
    if given.json_schema is not None and given.value is None:
        return given.json_schema.schema
    if given.json_schema is not None or given.value is None:
        raise HandrailError("The type 'json_schema' needs exactly one of 'json_schema' and 'value'.")
    # "schema" is no keyword of JSON Schema, so it marks a wrapper.
    is_wrapped = isinstance(given.value, dict) and "schema" in given.value
    return convert(given.value, _NamedSchema).schema if is_wrapped else given.value


def _parse(text: str) -> _Schema:
    try:
        schema = json.loads(check_document(text, "The schema"))
    except ValueError as error:
        raise HandrailError(f"The schema is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise HandrailError("The schema must be a JSON object.")
    return schema
