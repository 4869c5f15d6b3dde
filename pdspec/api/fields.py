"""The bounded types that request bodies are made of, and the fields that every dialect has."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from pdspec.core.errors import RequestError
from pdspec.core.request import MAX_TOP_LOGPROBS

MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_CHOICES = 128  # of one prompt; all prompts together may have MAX_PROMPTS
MAX_BIASES = 1024
MAX_SCHEMA_BYTES = 256 << 10  # of a grammar too, and of all tools together
MAX_NESTING = 64
_MAX_NAME_LENGTH = 256


def _check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PydanticCustomError("unicode", "holds a lone surrogate, which is not valid text") from None
    return text


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def check_json(value: Any) -> Any:
    """Bounds a value of any shape, such as a schema."""
    level = [value]
    for _ in range(MAX_NESTING):
        level = [child for parent in level for child in _children(parent)]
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
Name = Annotated[str, Field(max_length=_MAX_NAME_LENGTH), AfterValidator(_check_unicode)]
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
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_BiasedToken = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Biases = dict[_BiasedToken, Annotated[float, Field(ge=-100, le=100)]]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH), AfterValidator(_check_unicode)]
Stops = _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]


class OutputSchema(NamedTuple):
    """A JSON schema for the response, from a field of a dialect's own."""

    field: str
    schema: dict[str, Any]
    strict: bool


class Body(BaseModel):
    """Null means absent, and unknown fields pass. One in `unsupported` passes only if empty or neutral."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    reasons: ClassVar[dict[str, str]] = {}  # why some of those are not supported

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {name: value for name, value in body.items() if value is not None}
        for name, neutral in cls.unsupported.items():
            if name in body and body[name] not in (*neutral, [], ""):
                exception = f", except as {json.dumps(neutral[0])}" if neutral else ""
                reason = f": {cls.reasons[name]}" if name in cls.reasons else ""
                raise RequestError(name, f"is not supported{exception}{reason}")
        return body


class SamplingFields(Body):
    """The options that every dialect spells alike."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    stop: Stops = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = Field(
        default=False, validation_alias=AliasChoices("no_stop_trim", "include_stop_str_in_output")
    )
    skip_special_tokens: bool = True
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=10)] | None = None
    logit_bias: Annotated[_Biases, Field(max_length=MAX_BIASES, fail_fast=True)] = {}
    min_new_tokens: Count = Field(default=0, validation_alias=AliasChoices("min_new_tokens", "min_tokens"))
    json_schema: Source | JsonObject | None = None
    regex: Source | None = None
    ebnf: Source | None = None
    max_draft_tokens: Count | None = None
    logprobs_after_temperature: bool = False

    unsupported: ClassVar = {
        "structural_tag": (),
        "stop_regex": (),
        "lora_path": (),
        "bad_words": (),
        "allowed_token_ids": (),
        "use_beam_search": (False,),
        "beam_width": (1,),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "logits_processors": (),
        "custom_logit_processor": (),
        "return_hidden_states": (False,),
        "return_tokens_as_token_ids": (False,),
        "thinking_token_budget": (),
        "session_params": (),
        "kv_transfer_params": (),
        **{f"guided_{kind}": () for kind in ("json", "regex", "choice", "grammar")},
    }

    def stop_strings(self) -> tuple[str, ...]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return tuple(stop for stop in stops if stop)

    def output_schema(self) -> OutputSchema | None:
        return None


class RequestFields(Body):
    """The options of an HTTP request, rather than of one prompt, that every dialect spells alike."""

    model: Name | None = None
    stream: bool = False
    cache_salt: Name = ""
    extra_key: Name = ""  # SGLang's second salt
    return_step_lengths: bool = False
    timeout: Annotated[float, Field(gt=0, le=1e7)] | None = None
    # Tells apart the people behind one address and key.
    user: Annotated[Any, AfterValidator(check_json)] = None

    @property
    def salt(self) -> str:
        """Requests share a cache only where both keys agree. No client can send the joined form as one key."""
        if not self.extra_key:
            return self.cache_salt
        return json.dumps([self.cache_salt, self.extra_key]).ljust(_MAX_NAME_LENGTH + 1)


class GenerationFields(SamplingFields, RequestFields):
    """Of a dialect that has its sampling options at the top level."""

    seed: Seed | None = None
    rid: Name | None = None
    return_token_ids: bool = False
