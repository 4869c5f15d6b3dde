"""The fields that OpenAI's routes share."""

from typing import Literal

from pydantic import Field

from pdspec.api.fields import Body, Count, GenerationFields, JsonObject, OutputSchema
from pdspec.core.errors import RequestError

FormatType = Literal["text", "json_object", "json_schema"]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: JsonObject = Field(default={}, alias="schema")
    strict: bool = False

    def output_schema(self, kind: FormatType, field: str) -> OutputSchema | None:
        if kind == "json_schema":
            return OutputSchema(field, self.definition, self.strict)
        if kind == "json_object":
            return OutputSchema(field, {"type": "object"}, strict=True)
        return None


class ResponseFormat(Body):
    type: FormatType
    json_schema: NamedSchema | None = None


class OpenAiFields(GenerationFields):
    """Of chat and completions."""

    max_tokens: Count | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    def output_schema(self) -> OutputSchema | None:
        given = self.response_format
        if given.type == "json_schema" and not given.json_schema:
            raise RequestError("response_format.json_schema", "is needed where the type is json_schema")
        return (given.json_schema or _NO_SCHEMA).output_schema(given.type, "response_format")


_NO_SCHEMA = NamedSchema()
