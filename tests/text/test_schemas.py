"""What a schema's grammar writes is valid, and what is valid can be written, by jsonschema's and pydantic's word."""

import copy
import enum
import ipaddress
import json
import random
import re
import subprocess
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field

from pdspec.core.errors import RequestError
from pdspec.core.step import Tree
from pdspec.text import grammar_check, grammars, schemas
from tests.sampling.test_constraint import allowed, constrain, encode
from tests.support.checkpoints import EOS

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NO_EXTRAS = {"additionalProperties": False}
UNIQUE_STRINGS = {"type": "array", "items": STRING, "uniqueItems": True}
CHARACTERS = {encode(chr(code))[0]: chr(code) for code in range(32, 127)}
ENDINGS = set(encode('"]},@.='))


def holding(value, **keywords):
    return {"type": "object", "properties": {"v": value}, "required": ["v"], **NO_EXTRAS, **keywords}


def matching(pattern, **keywords):
    return STRING | {"pattern": pattern} | keywords


def optional(count, prefix="p", value=INTEGER):
    return {"type": "object", "properties": {f"{prefix}{index}": value for index in range(count)}, **NO_EXTRAS}


def enforceable(schema, strict):
    return schemas.enforceable(schema, strict, "tools", "the tool f")


def grammar_of(schema):
    return grammars.from_lark(f"start: {grammars.json_rule(schema)}", "")


def accepts(grammar, value):
    constraint = constrain(grammar)
    for token in [*encode(json.dumps(value)), EOS]:
        if token not in allowed(constraint.masks(Tree(), 0)):
            return False
        constraint.advance([token])
    return True


def random_text(grammar, seed):
    """None if it does not end soon."""
    generator = random.Random(seed)
    constraint = constrain(grammar)
    text = []
    for _ in range(300):
        choices = allowed(constraint.masks(Tree(), 0))
        if EOS in choices:
            return "".join(text)
        endings = [token for token in choices if token in ENDINGS]
        plain = [token for token in choices if token in CHARACTERS]
        token = generator.choice(endings if endings and generator.random() < 0.3 else plain)
        constraint.advance([token])
        text.append(CHARACTERS[token])
    return None


def random_texts(grammar, count=8):
    texts = [text for seed in range(count) if (text := random_text(grammar, seed))]
    assert texts
    return texts


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch", "twig"] = "branch"
    child: Annotated["Branch | Leaf", Field(discriminator="kind")]


UUID4 = "0f8fad5b-d9cb-469f-a165-70867728950e"
PYDANTIC_TYPES = [
    (set[Colour], ["green", "red"]),
    (frozenset[bool], [False]),
    (dict[Colour, int], {"red": 1, "green": 2}),
    (dict[Level, dict[Colour, Level]], {"2": {"green": 1}}),
    (Annotated[dict[Literal["a", "b"], int], Field(min_length=1)], {"b": 1}),
    (dict[uuid.UUID, bool], {UUID4: True}),
    (dict[Path, bool], {"/a b": True}),
    (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"abc": True}),
    (Path, "../a b"),
    (bytes, "abc"),
    (pydantic.SecretStr, "a b"),
    (pydantic.UUID1, str(uuid.UUID(UUID4, version=1))),
    (pydantic.UUID4, UUID4),
    (pydantic.Base64Bytes, "YQ=="),
    (pydantic.IPvAnyAddress, "10.0.0.1"),
    (ipaddress.IPv4Interface, "10.0.0.1/24"),
    (Annotated[int, Field(ge=-(2**63), lt=2**63)], -(10**17)),
    (Branch, {"kind": "branch", "child": {"kind": "twig", "child": {"kind": "leaf"}}}),
]


@pytest.mark.parametrize(("annotation", "example"), PYDANTIC_TYPES, ids=str)
def test_pydantic_reads_all_that_a_strict_schema_writes(annotation, example):
    model = pydantic.create_model("Model", __config__={"extra": "forbid"}, v=(annotation, ...))
    own = model.model_json_schema()
    assert accepts(grammar_of(enforceable(own, strict=True)), {"v": example})
    for schema in (own, openai.pydantic_function_tool(model)["function"]["parameters"]):
        for text in random_texts(grammar_of(enforceable(schema, strict=True)), 4):
            model.model_validate_json(text)


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EMAIL = r"^(?!\.)(?!.*\.\.)[a-c.]*[a-c]@[a-c]+\.[a-c]{2}$"  # of the form that zod 4 writes
PATH = STRING | {"format": "path"}
# A schema, values that it allows, and values that it does not.
EXACT = {
    "zod's record": ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [[]]),
    "names by pattern": ({"type": "object", "propertyNames": matching("^a+$")}, [{"aa": 1}], [{"b": 1}]),
    "names by date": ({"propertyNames": {"format": "date"}}, [{"2020-01-31": 1}], [{"2020-04-31": 1}]),
    "names beside properties": (
        {"type": "object", "properties": {"a": INTEGER, "c": {}}, "propertyNames": {"enum": ["a", "b"]}},
        [{"a": 1, "b": "x"}],
        [{"a": "x"}, {"c": 1}],
    ),
    "a small set": (UNIQUE_STRINGS | {"items": {"enum": [1, 1.0, True]}, "minItems": 1}, [[True, 1]], [[1, 1], []]),
    "a set of one": (UNIQUE_STRINGS | {"maxItems": 1}, [["a"]], [["a", "b"]]),
    "zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "zod's format": (matching("^[a-c]+$", format="cuid2"), ["abc"], ["d"]),
    "zod's time": (matching(r"^\d\d:\d\d$", format="time"), ["10:30"], ["10"]),
    "zod's e-mail": (matching(EMAIL, format="email"), ["a.b@c.ab"], [".a@c.ab", "a..b@c.ab"]),
    "pydantic's Decimal": (matching(r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"), ["-.5"], ["-.", ""]),
    "look-aheads": (matching(r"^(?=.*a|b)(?=.*\d)[a-c\d]{2,4}$"), ["1a", "b1"], ["aa", "1b"]),
    "other dialects": (matching(r"\A[[a]{1,2}{\Z"), ["[a{"], ["a"]),
    "a tuple": ({"type": "array", "items": [PATH, INTEGER], "additionalItems": False}, [["a", 1]], [[1], ["a", 1, 1]]),
    "unevaluated": ({"type": "object", "properties": {"a": {}}, "unevaluatedProperties": False}, [{}], [{"b": 1}]),
    "keywords as names and data": (
        {"properties": {"not": PATH, "title": {"const": {"uniqueItems": True, "$ref": "x", "title": "t"}}}} | NO_EXTRAS,
        [{"not": "a", "title": {"uniqueItems": True, "$ref": "x", "title": "t"}}],
        [{"not": 1}, {"title": {}}],
    ),
}


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize(("schema", "valid", "invalid"), EXACT.values(), ids=EXACT)
def test_a_rewritten_schema_is_exact(schema, valid, invalid):
    schema = holding(schema) | (DRAFT_7 if "additionalItems" in schema else {})
    with pytest.raises(RequestError):
        grammar_of(schema)
    before = copy.deepcopy(schema)
    grammar = grammar_of(enforceable(schema, strict=True))
    assert schema == before
    assert [value for value in valid + invalid if accepts(grammar, {"v": value})] == valid
    for text in random_texts(grammar):
        jsonschema.validate(json.loads(text), schema)


# A schema, the keyword that cannot be enforced, a value that it allows, and one that the rest still forbids.
INEXACT = [
    (UNIQUE_STRINGS, "uniqueItems", ["a", "b"], [1]),
    (matching(r"^(?!ab)[a-c]+\b$"), "pattern", "ba", "d"),
    (matching(r"^(a)\1$", maxLength=2), "pattern", "aa", "aaa"),
    (STRING | {"format": "zoneinfo"}, "format", "Europe/Oslo", 1),
    (INTEGER | {"not": {"const": 1}}, "not", 2, "a"),
    (INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, "if", 3, "a"),
    (INTEGER | {"minimum": 0, "multipleOf": 10**10}, "multipleOf", 10**10, -1),
    ({"type": "array", "items": INTEGER, "contains": {"const": 1}}, "contains", [2, 1], ["a"]),
    ({"oneOf": [INTEGER, {"type": "number", "minimum": 0}]}, "oneOf", 0.5, -0.5),
    (optional(3) | {"minProperties": 2}, "minProperties", {"p0": 1, "p2": 1}, {"q": 1}),
    (optional(200) | {"minProperties": 1}, "minProperties", {"p7": 1}, {"q": 1}),
    (optional(2) | {"dependentRequired": {"p0": ["p1"]}}, "dependentRequired", {"p1": 1}, {"q": 1}),
    ({"propertyNames": {"not": STRING}, "additionalProperties": INTEGER}, "propertyNames", {}, {"a": "b"}),
    ({"patternProperties": {"a": INTEGER, "b": STRING}, **NO_EXTRAS}, "patternProperties", {"b": "c"}, {"a": []}),
    ({"$ref": "#", "maxProperties": 1}, "$ref", None, 1),
    (optional(1700) | {"required": ["p0"]}, "properties", {"p0": 1, "p9": 1}, {"p0": "a"}),
    ({"anyOf": [optional(20, f"k{index}_") for index in range(128)]}, "anyOf", {"k5_1": 1}, []),
]


@pytest.mark.parametrize(("schema", "keyword", "valid", "invalid"), INEXACT, ids=[case[1] for case in INEXACT])
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_left_out(schema, keyword, valid, invalid):
    schema = holding({"anyOf": [schema, {"type": "null"}]})
    blame = f"tools: the schema of the tool f is strict, but {re.escape(keyword)} at #/properties/v(/anyOf/0)? cannot"
    with pytest.raises(RequestError, match=blame):
        enforceable(schema, strict=True)
    grammar = grammar_of(enforceable(schema, strict=False))
    assert accepts(grammar, {"v": valid})
    assert not accepts(grammar, {"v": invalid})


def test_an_error_gives_the_place_in_the_schema_as_it_was_sent():
    parts = {"components": {"a/b": holding(UNIQUE_STRINGS)}, "definitions": {"unused": {"not": STRING}}}
    with pytest.raises(RequestError, match="uniqueItems at #/components/a~1b/properties/v "):
        enforceable(holding({"$ref": "#/components/a~1b"}, **parts), strict=True)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"type": 7}, "type at #/properties/v must be a JSON type"),
        ({"type": "array", "maxItems": -1}, "maxItems at #/properties/v must be a count"),
        ({"anyOf": [1]}, "anyOf at #/properties/v must be a list of schemas"),
        (matching("(a"), "pattern at #/properties/v has unbalanced"),
        ({"$ref": "#/$defs/a"}, "at #/properties/v names no part"),
        ({"$ref": "other.json"}, "at #/properties/v names no part"),
        ({"$ref": 7}, "at #/properties/v names no part"),
        ({"$ref": "//["}, "is not a URI"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_an_invalid_schema_is_refused(schema, problem, strict):
    with pytest.raises(RequestError, match=f"tools: the schema of the tool f .*{problem}"):
        enforceable(holding(schema), strict)


def test_openapi_and_draft_4_spellings_are_read():
    number = INTEGER | {"minimum": 1, "exclusiveMinimum": True, "nullable": True, "required": True, "format": None}
    grammar = grammar_of(enforceable(holding({"type": "array", "items": number, "maxItems": 2.0}), strict=True))
    assert [accepts(grammar, {"v": value}) for value in ([2, None], [1], [2, 2, 2])] == [True, False, False]


@pytest.mark.parametrize(
    "schema",
    [
        Leaf.model_json_schema(),
        holding(STRING | {"nullable": True, "required": True}),
        holding({"type": "array", "prefixItems": [INTEGER]}) | DRAFT_7,
        holding({"$ref": "#a"}, **{"$defs": {"x": {"$anchor": "a", "format": "date", **STRING}}}),
        holding({"$id": "Node", "type": "array", "items": {"$ref": "Node"}, "maxItems": 2}),
        holding({"$id": "inner", "$ref": "#/$defs/x", "$defs": {"x": INTEGER}}, **{"$defs": {"x": STRING}}),
        {"properties": {"a": holding(INTEGER), "b": {"$ref": "#/properties/a"}}, "type": "object", **NO_EXTRAS},
        {"$ref": "#/$defs/x", "$defs": {"x": holding(INTEGER)}, "x-guidance": {"key_separator": ":"}},
    ],
)
def test_a_schema_that_llguidance_takes_keeps_its_tokens(schema):
    assert random_texts(grammar_of(enforceable(schema, strict=False))) == random_texts(grammar_of(schema))


def test_each_property_stands_alone_with_the_definitions():
    node = {"type": "object", "properties": {"a": PATH, "b": {"$ref": "#/definitions/n/properties/a"}}}
    schema = enforceable({"type": "object", "$ref": "#/definitions/n", "definitions": {"n": node}}, strict=True)
    grammar = grammar_of(schema["properties"]["b"] | {"$defs": schema["$defs"]})
    assert accepts(grammar, "a")
    assert not accepts(grammar, 1)


def tagged(index):
    """Wide only if taken together with its like."""
    opening = {"id": INTEGER, "kind": {"const": index}, "arguments": optional(15)}
    return {"type": "object", "properties": opening | optional(15)["properties"], "required": list(opening)}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (optional(600), {"p0": 1, "p1": 2, "p599": 3}),
        (optional(1500, value={}), {"p0": [{"a": 1}]}),
        (optional(45) | {"minProperties": 1}, {"p0": 1, "p44": 2}),
        ({"anyOf": [optional(10, f"k{index}_") for index in range(128)]}, {"k9_0": 1}),
        ({"anyOf": [tagged(index) for index in range(128)]}, {"id": 1, "kind": 9, "arguments": {"p1": 1}, "p2": 1}),
        ({"enum": [{"a": index} for index in range(2100)]}, {"a": 2099}),
        ({"enum": [f"name {index}" for index in range(10_000)]}, "name 9999"),
        ({"type": "array", "items": STRING | {"maxLength": 10**6}, "maxItems": 10**9}, ["a", "b"]),
    ],
    ids=["600", "1500", "at least one", "union", "tagged union", "enum of objects", "enum", "counts"],
)
def test_a_wide_schema_is_enforced_to_its_end(schema, value):
    assert accepts(grammar_of(enforceable(schema, strict=True)), value)


def test_a_grammar_with_too_many_rules_is_refused_before_its_first_token():
    choices = " ".join(f'("a" | "b" "c{index % 9}")?' for index in range(35_000))
    with pytest.raises(RequestError, match="is too large"):
        constrain(f"start: {choices}")


def test_descriptions_start_no_process_and_a_second_turn_compiles_nothing(monkeypatch):
    schema = holding({"$ref": "#/$defs/x"}, description="Long. " * 5000, **{"$defs": {"x": UNIQUE_STRINGS}})
    monkeypatch.delattr(subprocess, "run")
    first = enforceable(schema, strict=False)
    monkeypatch.delattr(grammar_check, "check")
    assert enforceable(schema, strict=False) == first


WORDS = ["a", "b", "ab", "A1", "", "not"]
PATTERNS = ["^a", "b$", "^(?=.*A)(?=.*1)", r"\ba", r"(a)\1?", "^(?!a)..?$", "^(?=a)a|b"]


def random_value(generator, depth=2):
    choices = [*WORDS, 0, 1, 2, 1.5, True, None]
    if depth:
        members = [random_value(generator, depth - 1) for _ in range(generator.randrange(3))]
        choices += [members, dict(zip(generator.sample(WORDS, 2), members, strict=False))] * 4
    return generator.choice(choices)


def random_schema(generator, depth):
    pick = generator.choice

    def part():
        return random_schema(generator, depth - 1) if depth else pick([True, False, STRING, {"enum": ["a", "b"]}])

    kind = pick(["string", "integer", "array", "object", None])
    makers = {
        "string": {"pattern": lambda: pick(PATTERNS), "maxLength": lambda: 2, "format": lambda: "path"},
        "integer": {"minimum": lambda: pick([1, -1e30]), "maximum": lambda: 1e30, "multipleOf": lambda: 2},
        "array": {"items": part, "contains": part, "unevaluatedItems": part, "uniqueItems": lambda: True},
        "object": {
            **dict.fromkeys(("additionalProperties", "propertyNames", "unevaluatedProperties"), part),
            "properties": lambda: {pick(WORDS): part(), pick(WORDS): part()},
            "patternProperties": lambda: {pick(PATTERNS): part()},
            "required": lambda: [pick(WORDS)],
            "minProperties": lambda: 1,
        },
        None: {"not": part, **dict.fromkeys(("anyOf", "oneOf", "allOf"), lambda: [part(), part()])},
    }[kind]
    schema = {keyword: makers[keyword]() for keyword in generator.sample(list(makers), generator.randint(1, 3))}
    return schema | ({"type": kind} if kind else {})


def test_random_schemas_are_only_loosened_and_if_strict_only_write_what_is_valid():
    num_strict = 0
    for seed in range(150):
        generator = random.Random(seed)
        schema = {"anyOf": [random_schema(generator, 1), {"type": "null"}]}
        original = jsonschema.Draft202012Validator(schema)
        loosened = jsonschema.Draft202012Validator(enforceable(schema, strict=False))
        for _ in range(20):
            value = random_value(generator)
            assert loosened.is_valid(value) or not original.is_valid(value), seed
        try:
            grammar = grammar_of(enforceable(schema, strict=True))
        except RequestError:
            continue
        num_strict += 1
        for text in random_texts(grammar, 3):
            assert original.is_valid(json.loads(text)), seed
    assert 30 < num_strict < 120
