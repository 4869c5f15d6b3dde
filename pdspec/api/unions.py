"""Unions of bodies that are told apart by their `type`."""

from dataclasses import dataclass
from typing import Any, get_args

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, PydanticCustomError, core_schema


@dataclass(frozen=True)
class ByType:
    """Annotates a union whose members each have a literal `type`. Any other type is refused by name."""

    key: str = "type"
    default: str | None = None

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(union) or (union,)
        by_type = {kind: member for member in members for kind in get_args(member.model_fields[self.key].annotation)}

        def type_of(value: dict[str, Any]) -> Any:
            return value.get(self.key) or self.default

        def tag_of(value: Any) -> str:
            """A tag that is no identifier stays out of the field's name in an error."""
            member = by_type[type_of(value)] if isinstance(value, dict) else type(value)
            return f"<{member.__name__}>"

        def check(value: Any) -> Any:
            if not isinstance(value, dict):
                raise PydanticCustomError("model_type", "input should be an object")
            kind = type_of(value)
            if not isinstance(kind, str) or kind not in by_type:
                problem = "the {key} {kind} is not supported; use one of {known}"
                context = {"key": self.key, "kind": ascii(kind)[:100], "known": ", ".join(by_type)}
                raise PydanticCustomError("unsupported", problem, context)
            return value

        choices: dict[Any, CoreSchema] = {f"<{each.__name__}>": handler.generate_schema(each) for each in members}
        tagged = core_schema.tagged_union_schema(choices, tag_of)
        return core_schema.no_info_before_validator_function(check, tagged)
