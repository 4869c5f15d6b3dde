"""The bounded types that request bodies are made of, and the one place where a body is parsed."""

import asyncio
import json
import json.scanner
import re
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError
from starlette.requests import Request

from pdspec.core.errors import RequestError
from pdspec.core.request import MOST_ALTERNATIVES

MAX_BODY_BYTES = 16 << 20
MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_CHOICES = 128  # of one prompt; all prompts together may have MAX_PROMPTS
MAX_BIASES = 1024
MAX_SCHEMA_BYTES = 256 << 10  # of a grammar too, and of all tools together
MAX_NESTING = 64

_LARGE_BODY_BYTES = 256 << 10  # about 5 ms of parsing, beyond which it is done off the event loop
_OPENS_LIST = re.compile(r"\s*\[")


def _check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PydanticCustomError("unicode", "holds a lone surrogate, which is not valid text") from None
    return text


def check_json(value: Any) -> Any:
    """Bounds a value of any shape, such as a schema."""
    level = [value]
    for _ in range(MAX_NESTING):
        level = [i for v in level if isinstance(v, dict | list) for i in (v.values() if isinstance(v, dict) else v)]
    if level:
        raise PydanticCustomError("nesting", f"is nested more than {MAX_NESTING} deep")
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except ValueError:
        raise PydanticCustomError("json", "holds a lone surrogate or a number that is not finite") from None
    if size > MAX_SCHEMA_BYTES:
        raise PydanticCustomError("size", f"is over the limit of {MAX_SCHEMA_BYTES} bytes")
    return value


Text = Annotated[str, AfterValidator(_check_unicode)]
Name = Annotated[str, Field(max_length=256), AfterValidator(_check_unicode)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
# Failing fast spares an error for each of a long prompt's tokens, in each member of a union.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Texts = Annotated[list[Text], Field(fail_fast=True)]
# pydantic keeps the GIL except in a validator written in Python, so a batch has one between its prompts.
TokenBatch = Annotated[list[Annotated[TokenIds, AfterValidator(lambda ids: ids)]], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
JsonObject = Annotated[dict[str, Any], AfterValidator(check_json)]
Source = Annotated[str, Field(max_length=MAX_SCHEMA_BYTES), AfterValidator(_check_unicode)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Biases = dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH), AfterValidator(_check_unicode)]


class Body(BaseModel):
    """Null means absent, and unknown fields pass. One in `unsupported` passes only if empty or neutral."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {name: value for name, value in body.items() if value is not None}
        for name, neutral in cls.unsupported.items():
            if name in body and body[name] not in (*neutral, [], ""):
                exception = f", except as {json.dumps(neutral[0])}" if neutral else ""
                raise RequestError(name, f"is not supported{exception}")
        return body


class SamplingFields(Body):
    """The options that every dialect spells alike."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = None
    logit_bias: Annotated[_Biases, Field(max_length=MAX_BIASES)] = {}
    min_new_tokens: Count = Field(default=0, validation_alias=AliasChoices("min_new_tokens", "min_tokens"))
    json_schema: Source | JsonObject | None = None
    regex: Source | None = None
    ebnf: Source | None = None
    max_draft_tokens: Count | None = None

    unsupported: ClassVar = {
        "structural_tag": (),
        "stop_regex": (),
        "lora_path": (),
        "bad_words": (),
        "allowed_token_ids": (),
        "use_beam_search": (False,),
        "structured_outputs": (),
        **{f"guided_{kind}": () for kind in ("json", "regex", "choice", "grammar")},
    }


class RequestFields(Body):
    """The options of a whole request, which every dialect spells alike."""

    stream: bool = False
    cache_salt: Name = ""
    return_step_lengths: bool = False
    timeout: Annotated[float, Field(gt=0, le=1e7)] | None = None
    user: Annotated[Any, AfterValidator(check_json)] = None  # tells apart the people behind one address and key


Parsed = TypeVar("Parsed", bound=Body)


async def parse(request: Request, kind: type[Parsed]) -> Parsed:
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise RequestError("body", f"is over the limit of {MAX_BODY_BYTES} bytes")
    if len(raw) > _LARGE_BODY_BYTES:
        return await asyncio.to_thread(_parse, raw, kind, _BatchDecoder)
    return _parse(raw, kind)


class _BatchDecoder(json.JSONDecoder):
    """Reads a list of lists an item at a time. The C scanner keeps the GIL until it has read all that it is given."""

    def __init__(self) -> None:
        super().__init__()
        scan_in_c = json.scanner.make_scanner(self)  # type: ignore[arg-type]

        def parse_array(position: tuple[str, int], scan_in_python: object) -> Any:
            text, after_bracket = position
            if _OPENS_LIST.match(text, after_bracket):
                return json.decoder.JSONArray(position, scan_in_c)  # type: ignore[attr-defined]
            return scan_in_c(text, after_bracket - 1)

        self.parse_array = parse_array
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _parse(raw: bytearray, kind: type[Parsed], decoder: type[json.JSONDecoder] | None = None) -> Parsed:
    try:
        body = json.loads(raw, cls=decoder)
    except RecursionError:
        raise RequestError("body", "is nested too deeply") from None
    except ValueError as error:
        raise RequestError("body", f"is not valid JSON: {error}") from None
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise _describe(error) from None


def documented(kind: type[Body]) -> dict[str, Any]:
    """What FastAPI needs to describe a route whose body `parse` reads."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(part: Any) -> Any:
        if isinstance(part, dict):
            named = definitions[part["$ref"].rpartition("/")[2]] if "$ref" in part else part
            return {key: inline(value) for key, value in named.items()}
        return list(map(inline, part)) if isinstance(part, list) else part

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline(schema)}}}}


def _describe(error: ValidationError) -> RequestError:
    """Of a union's complaints, the telling one is from the member that got furthest."""
    problems = error.errors(include_url=False, include_input=False)
    problems = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(problems, key=lambda problem: (not problem["type"].endswith("_type"), len(problem["loc"])))
    path = [str(part) for part in problem["loc"] if isinstance(part, int) or _is_field(part)]
    return RequestError(".".join(path) or "body", problem["msg"][0].lower() + problem["msg"][1:])


def _is_field(part: str) -> bool:
    return part.isascii() and part.isidentifier() and part.islower() and part not in ("str", "int", "float", "bool")
