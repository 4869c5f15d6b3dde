"""The bodies of SGLang's routes."""

import uuid
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field

from pdspec.api.fields import (
    MAX_PROMPTS,
    Body,
    Count,
    Name,
    RequestFields,
    SamplingFields,
    Seed,
    Text,
    Texts,
    TokenBatch,
    TokenIds,
    TopLogprobs,
)
from pdspec.api.generation import PromptSpec, RequestOptions
from pdspec.api.prompts import GivenPrompts, is_batch, split_prompts
from pdspec.core.errors import RequestError
from pdspec.text.images import ImageSource

_DEFAULT_MAX_NEW_TOKENS = 128

Value = TypeVar("Value")
_Start = Annotated[int, Field(ge=-1, lt=2**30)]
# One value for each prompt. Neither a long list nor a bad one is read to its end.
_Each = Annotated[list[Value], Field(max_length=MAX_PROMPTS, fail_fast=True)]

PER_PROMPT_FIELDS = (
    "sampling_params",
    "rid",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "cache_salt",
    "extra_key",
)


class SamplingParams(SamplingFields):
    max_new_tokens: Count | None = None
    sampling_seed: Seed | None = None


class GenerateBody(RequestFields):
    text: Text | Texts | None = None
    input_ids: TokenIds | TokenBatch | None = None
    image_data: str | _Each[str | _Each[str] | None] | None = None
    sampling_params: SamplingParams | _Each[SamplingParams] = SamplingParams()
    rid: Name | _Each[Name] | None = None
    return_logprob: bool | _Each[bool] = False
    logprob_start_len: _Start | _Each[_Start] = -1
    top_logprobs_num: TopLogprobs | _Each[TopLogprobs] = 0
    cache_salt: Name | _Each[Name] = ""  # type: ignore[assignment]
    extra_key: Name | _Each[Name] = ""  # type: ignore[assignment]
    return_text_in_logprobs: bool = False
    incremental_stream: bool = False

    unsupported: ClassVar = {
        "return_hidden_states": (False,),
        "token_ids_logprob": (),
        "input_embeds": (),
        "audio_data": (),
        "video_data": (),
        "lora_path": (),
        "session_params": (),
        "custom_logit_processor": (),
    }

    @property
    def is_batch(self) -> bool:
        given, _ = self._given_prompts()
        return is_batch(given)

    @property
    def num_choices(self) -> int:
        count = len(split_prompts(*self._given_prompts()))
        return sum(params.n for params in one_each(self.sampling_params, count, "sampling_params"))

    def prompt_specs(self) -> list[PromptSpec]:
        prompts = split_prompts(*self._given_prompts())
        count = len(prompts)
        all_params = one_each(self.sampling_params, count, "sampling_params")
        wants_logprobs = one_each(self.return_logprob, count, "return_logprob")
        starts = one_each(self.logprob_start_len, count, "logprob_start_len")
        top_logprobs = one_each(self.top_logprobs_num, count, "top_logprobs_num")
        salts = self._salts(count)
        images = self._images(count)

        specs = []
        for index, params in enumerate(all_params):
            options = RequestOptions(
                _DEFAULT_MAX_NEW_TOKENS if params.max_new_tokens is None else params.max_new_tokens,
                seed=params.sampling_seed,
                cache_salt=salts[index],
                top_logprobs=top_logprobs[index] if wants_logprobs[index] else None,
                # The token at the start is listed, but with no logprob.
                echo_from=starts[index] + 1 if wants_logprobs[index] else 0,
            )
            specs.append(PromptSpec(replace(prompts[index], images=images[index]), params, options))
        return specs

    def prompt_ids(self, count: int, request_id: str) -> list[str]:
        if self.rid:
            return one_each(self.rid, count, "rid")
        if self.is_batch:
            return [uuid.uuid4().hex for _ in range(count)]
        return [request_id]

    def _images(self, count: int) -> list[tuple[ImageSource, ...]]:
        """A batch has an entry for each prompt, or one image for all."""
        given = self.image_data
        if self.is_batch and isinstance(given, list) and given:
            entries: list[Any] = one_each(given, count, "image_data")
            return [_sources(entry, f"image_data.{index}") for index, entry in enumerate(entries)]
        return [_sources(given, "image_data")] * count

    def _salts(self, count: int) -> list[str]:
        cache_salts = one_each(self.cache_salt, count, "cache_salt")
        extra_keys = one_each(self.extra_key, count, "extra_key")
        pairs = zip(cache_salts, extra_keys, strict=True)
        return [RequestFields(cache_salt=salt, extra_key=key).salt for salt, key in pairs]

    def _given_prompts(self) -> tuple[GivenPrompts, str]:
        """With the name of their field."""
        if self.text is not None and self.input_ids is None:
            return self.text, "text"
        if self.input_ids is not None and self.text is None:
            return self.input_ids, "input_ids"
        raise RequestError("text", "give either text or input_ids")


class AbortBody(Body):
    rid: Name | None = None
    abort_all: bool = False


def _sources(given: str | list[Any] | None, field: str) -> tuple[ImageSource, ...]:
    if isinstance(given, list):
        return tuple(source for index, each in enumerate(given) for source in _sources(each, f"{field}.{index}"))
    return (ImageSource(field, given),) if given else ()


def one_each(given: Value | list[Value], count: int, field: str) -> list[Value]:
    if not isinstance(given, list):
        return [given] * count
    if len(given) != count:
        raise RequestError(field, f"has {len(given)} entries for {count} prompts")
    return given
