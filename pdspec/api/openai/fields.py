"""The fields that OpenAI's chat and completions routes share."""

from typing import Any, Literal

from pydantic import Field

from pdspec.api.fields import Body, Count, JsonObject, Name, RequestFields, SamplingFields, Seed
from pdspec.core.errors import RequestError
from pdspec.text import grammars
from pdspec.text.grammars import FieldGrammar


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: JsonObject = Field(default={}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def grammar(self) -> FieldGrammar | None:
        if self.type == "text":
            return None
        field = "response_format"
        return FieldGrammar(field, grammars.from_schema(self._schema(), field))

    def _schema(self) -> dict[str, Any]:
        if self.type == "json_object":
            return {"type": "object"}
        if not self.json_schema:
            problem = "is needed where the type is json_schema"
            raise RequestError("response_format.json_schema", problem)
        return self.json_schema.definition


class OpenAiFields(SamplingFields, RequestFields):
    max_tokens: Count | None = None
    seed: Seed | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    rid: Name | None = None
