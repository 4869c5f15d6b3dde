"""What the dialects share: making a prompt and its options into requests."""

import asyncio
import dataclasses
import random
import secrets
from dataclasses import dataclass
from typing import Any

from pdspec.api import grammars
from pdspec.api.fields import MAX_PROMPTS, SamplingFields
from pdspec.balancer.registry import Group
from pdspec.core.errors import RequestError
from pdspec.core.request import Request, Sampling
from pdspec.text.detokenizer import TextOptions, Transcript
from pdspec.text.tokenizer import Codec

_GREEDY_BELOW = 1e-6
_CHARACTERS_PER_TOKEN = 128  # a text with more cannot fit, and is refused without the cost of tokenising it


@dataclass(frozen=True, slots=True)
class Prompt:
    content: str | list[int]
    field: str  # its name in the request
    chat: bool = False


@dataclass(frozen=True, slots=True)
class Limit:
    tokens: int | None  # None: as many as fit
    field: str
    is_default: bool = False  # the client did not ask for it, so it shrinks to fit


@dataclass(frozen=True, slots=True)
class Ask:
    """The options that each dialect spells in its own way."""

    limit: Limit
    seed: int | None = None
    cache_salt: str = ""
    logprobs: int = -1
    echo_from: int = 0
    grammar: tuple[str, str] | None = None  # the field that asks for it, and the grammar
    markers: frozenset[int] = frozenset()


def split_prompts(given: str | list[int] | list[str] | list[list[int]], field: str) -> list[Prompt]:
    batch: list[Any] = list(given) if is_batch(given) else [given]
    if len(batch) > MAX_PROMPTS:
        raise RequestError(field, f"has {len(batch)} prompts, and the limit is {MAX_PROMPTS}")
    return [Prompt(content, field) for content in batch]


def is_batch(given: str | list[int] | list[str] | list[list[int]]) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


class Model:
    """One model, as a request sees it. A request keeps its model for life."""

    def __init__(self, group: Group, codec: Codec, seeds: random.Random) -> None:
        self.key, self.max_len, self.info = group.model, group.max_len, group.decode[0].info
        self.codec = codec
        self._seeds = seeds
        self._grammars: dict[int, str] = {}  # by the options' identity, as a batch shares them

    async def prepare(self, jobs: list[tuple[Prompt, SamplingFields, Ask]]) -> list[list[Transcript]]:
        """The choices of each prompt."""
        prompts: list[list[Transcript]] = []
        for job in jobs:
            if prompts:
                await asyncio.sleep(0)  # other streams go on between a batch's prompts
            prompts.append(await self._choices(*job))
        return prompts

    async def _choices(self, prompt: Prompt, options: SamplingFields, ask: Ask) -> list[Transcript]:
        tokens, limit = await self._tokenise(prompt), ask.limit
        room = self.max_len - len(tokens)
        if room < (limit.tokens != 0):
            raise RequestError(prompt.field, f"has {len(tokens)} tokens, but a request holds {self.max_len}")
        if limit.tokens is not None and limit.tokens > room and not limit.is_default:
            raise RequestError(
                limit.field,
                f"is {limit.tokens}, but the prompt has {len(tokens)} tokens and a request holds {self.max_len}",
            )
        sampling = self._sampling(options, room if limit.tokens is None else min(limit.tokens, room), ask)
        sampling = dataclasses.replace(sampling, grammar=await self._grammar(options, ask))
        echo_from, family = ask.echo_from * (ask.echo_from < len(tokens)), secrets.token_hex(8) * (options.n > 1)
        request = Request(tuple(tokens), len(tokens), sampling, echo_from, ask.cache_salt, family)

        stops = tuple(filter(None, [options.stop] if isinstance(options.stop, str) else options.stop))
        text = TextOptions(stops, options.no_stop_trim, options.skip_special_tokens, prompt.chat, ask.markers)
        seed = self._seeds.getrandbits(64) if ask.seed is None else ask.seed
        return [Transcript(_choice(request, seed, index), text, self.codec) for index in range(options.n)]

    async def _tokenise(self, prompt: Prompt) -> list[int]:
        tokens = prompt.content
        if tokens and isinstance(tokens, str):
            if len(tokens) > _CHARACTERS_PER_TOKEN * self.max_len:
                raise RequestError(prompt.field, f"is far longer than the {self.max_len} tokens a request holds")
            tokens = await asyncio.to_thread(self.codec.encode, tokens, add_special_tokens=not prompt.chat)
        if not tokens or isinstance(tokens, str):
            raise RequestError(prompt.field, "is empty")
        self._check_ids(tokens, prompt.field)
        return tokens

    async def _grammar(self, options: SamplingFields, ask: Ask) -> str:
        if id(options) not in self._grammars:
            plain = options.json_schema is None and options.regex is None and options.ebnf is None and not ask.grammar
            self._grammars[id(options)] = "" if plain else await grammars.from_options_on_thread(options, ask.grammar)
        return self._grammars[id(options)]

    def _check_ids(self, ids: list[int], field: str) -> None:
        if ids and max(ids) >= self.info.vocab_size:
            raise RequestError(field, f"has the token id {max(ids)}, but the vocabulary has {self.info.vocab_size}")

    def _sampling(self, options: SamplingFields, max_new_tokens: int, ask: Ask) -> Sampling:
        def setting(name: str, neutral: float) -> float:
            given = getattr(options, name)
            return float(self.codec.sampling_defaults.get(name, neutral) if given is None else given)

        biases = {int(token): value for token, value in options.logit_bias.items()}
        self._check_ids(options.stop_token_ids, "stop_token_ids")
        self._check_ids(list(biases), "logit_bias")
        if options.min_new_tokens > max_new_tokens:
            raise RequestError(
                "min_new_tokens", f"is {options.min_new_tokens}, over the limit of {max_new_tokens} tokens"
            )
        temperature, ends = setting("temperature", 1), [t for t in self.codec.eos_token_ids if t < self.info.vocab_size]
        return Sampling(
            max_new_tokens,
            temperature=0.0 if temperature < _GREEDY_BELOW else temperature,
            top_k=max(int(setting("top_k", 0)), 0),
            top_p=setting("top_p", 1),
            min_p=setting("min_p", 0),
            stop_token_ids=(*options.stop_token_ids, *(() if options.ignore_eos else ends)),
            min_new_tokens=options.min_new_tokens,
            repetition_penalty=setting("repetition_penalty", 1),
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            bias_tokens=tuple(biases),
            bias_values=tuple(biases.values()),
            logprobs=ask.logprobs,
            max_guesses=63 if options.max_draft_tokens is None else min(options.max_draft_tokens, 63),
        )


def _choice(request: Request, seed: int, index: int) -> Request:
    """Choice i is the answer that seed + i gives alone. Only the first scores the prompt."""
    sampling = dataclasses.replace(request.sampling, seed=(seed + index + 2**63) % 2**64 - 2**63)
    return dataclasses.replace(request, sampling=sampling, echo_from=0 if index else request.echo_from)
