"""Schemas as agent libraries write them, as tools and as response formats."""

import json
from pathlib import Path

import pydantic
import pytest

from tests.support.cluster import split
from tests.support.dialects import CHAT, DIALECTS, tool
from tests.support.scripted import Scripted
from tests.support.templates import AGENT
from tests.text.test_schemas import UNIQUE_STRINGS, Colour, encode, matching, optional

# Only the first tool's name is in the prompt, as the schemas would not fit the context.
TEMPLATE = AGENT.replace("tools | tojson", "tools[0].function.name")


class Order(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    counts: dict[Colour, bool]
    file: Path


class TaggedOrder(Order):
    tags: set[str]
    code: str = pydantic.Field(json_schema_extra={"pattern": "^(?!b)[a-c]$"})


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "agent.jinja"
    template.write_text(TEMPLATE)
    with split(tiny, f"--speculative-algorithm NGRAM --chat-template {template}") as cluster:
        yield cluster


def generate(cluster, **options):
    """Streamed, where a failure could come after the status. A bias makes the random model end its values."""
    bias = {str(token): 8 for token in encode('"]}')}
    body = CHAT.body(limit=400, **options) | {"logit_bias": bias, "temperature": 1, "seed": 1}
    return CHAT.assemble(list(cluster.stream(CHAT.path, body)))


def test_a_strict_response_format_is_valid(cluster):
    Order.model_validate_json(generate(cluster, schema=Order.model_json_schema()).content)


def test_a_tool_that_is_not_strict_keeps_what_can_be_enforced(cluster):
    tools = [{"name": "order", "parameters": TaggedOrder.model_json_schema()}]
    ((_, arguments),) = generate(cluster, tools=tools, required=True).calls
    assert TaggedOrder.model_validate_json(arguments).code in ("a", "b", "c")


def test_600_optional_properties_are_served(cluster):
    schema = optional(600, value={"type": "boolean"}) | {"required": ["p599"]}
    assert "p599" in json.loads(generate(cluster, schema=schema).content)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_only_the_strict_tool_is_refused_by_name_and_keyword(dialect):
    tools = [tool("lax", {"code": matching("^(?!b).$")}), tool("exact", {"tags": UNIQUE_STRINGS}, strict=True)]
    status, response = Scripted().call(DIALECTS[dialect].path, DIALECTS[dialect].body(tools=tools))
    assert status == 400
    assert "the tool exact is strict, but uniqueItems at #/properties/tags" in response["error"]["message"]


@pytest.mark.parametrize(
    ("tool_format", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "f0", "arguments": {"p1": %s}}\n</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=f0>\n<parameter=p1>\n%s\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_128_strict_tools_are_served_though_one_is_wide(tool_format, call):
    server = Scripted(tool_format, TEMPLATE)
    sizes = [600, *[20] * 127]
    tools = [{"name": f"f{index}", "parameters": optional(size), "strict": True} for index, size in enumerate(sizes)]
    server.ok(CHAT.path, CHAT.body(tools=tools))
    assert server.allows(call % 1)
    assert not server.allows(call % "true")
