"""Makes a prompt and its options into the requests that workers take, one for each choice."""

import asyncio
import dataclasses
import random
import secrets
from dataclasses import dataclass
from typing import NamedTuple

from pdspec.api import grammars
from pdspec.api.fields import SamplingFields
from pdspec.api.images.loader import ImageLoader
from pdspec.api.prompts import COUNTED_CONTEXTS, Prompt, tokenise, tokenise_to_count
from pdspec.balancer.registry import Group
from pdspec.core.errors import ContextLengthError, RequestError
from pdspec.core.request import Request, Sampling
from pdspec.text.detokenizer import Detokenizer, TextOptions
from pdspec.text.grammars import FieldGrammar
from pdspec.text.parser import ParserOptions
from pdspec.text.template_traits import generation_prompt_len
from pdspec.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-6
_MAX_DRAFT_TOKENS = 63


@dataclass(frozen=True, slots=True)
class RequestOptions:
    """The options that each dialect spells in its own way."""

    max_tokens: int | None  # a cap, which shrinks to fit the context; None for as many as fit
    seed: int | None = None
    cache_salt: str = ""
    top_logprobs: int | None = None  # None: no logprobs at all
    echo_from: int = 0  # the first position of the prompt whose logprob is wanted; 0 for none
    # The rest is for chat.
    grammar: FieldGrammar | None = None  # of the whole response, which includes any that the fields give
    parser: ParserOptions = dataclasses.field(default_factory=ParserOptions)
    opens_text: bool = False


class PromptSpec(NamedTuple):
    """One prompt of a request, with all its options."""

    prompt: Prompt
    fields: SamplingFields
    options: RequestOptions


class ServedModel:
    """One model, as one request sees it. Once a request has gone to a worker, it keeps its model."""

    def __init__(
        self, group: Group, name: str | None, tokenizer: Tokenizer, images: ImageLoader, seeds: random.Random
    ) -> None:
        info = group.decode[0].info
        self.key = group.model
        # Workers may serve one model under several names.
        names = [client.info.model_name for client in group.decode]
        self.name = name if name in names else info.model_name
        self.tokenizer = tokenizer
        self.images = images
        self.max_len = group.max_len
        self._vocab_size = info.vocab_size
        self._seeds = seeds
        self._grammars: dict[int, FieldGrammar | None] = {}  # by the fields' identity, as a batch shares them

    async def prepare(self, specs: list[PromptSpec]) -> list[list[Detokenizer]]:
        """The choices of each prompt."""
        prompts: list[list[Detokenizer]] = []
        for spec in specs:
            if prompts:
                await asyncio.sleep(0)  # other streams go on between a batch's prompts
            prompts.append(await self._choices(spec))
        return prompts

    async def tokens_to_count(self, prompt: Prompt, salt: str) -> list[int]:
        """Also of a prompt that has outgrown the context."""
        tokens = await tokenise_to_count(prompt, self.tokenizer, self.max_len)
        if prompt.images:
            tokens, _ = await self.images.expand(prompt, tokens, salt, COUNTED_CONTEXTS * self.max_len)
        return tokens

    async def _choices(self, spec: PromptSpec) -> list[Detokenizer]:
        prompt, fields, options = spec
        tokens = await tokenise(prompt, self.tokenizer, self.max_len)
        tokens, images = await self.images.expand(prompt, tokens, options.cache_salt, self.max_len)
        max_new_tokens = self._max_new_tokens(options.max_tokens, len(tokens), prompt.field)
        self._check_ids(tokens, prompt.field)
        sampling = self._sampling(fields, options, max_new_tokens)
        grammar = await self._grammar(fields, options)
        request = Request(
            tokens=tuple(tokens),
            prompt_len=len(tokens),
            sampling=dataclasses.replace(sampling, grammar=grammar),
            echo_from=options.echo_from if options.echo_from < len(tokens) else 0,
            cache_salt=options.cache_salt,
            parallel_samples_id=secrets.token_hex(8) if fields.n > 1 else "",
            generation_prompt_len=generation_prompt_len(self.tokenizer),
            images=images,
        )
        text_options = TextOptions(
            stops=fields.stop_strings(),
            keep_stop=fields.no_stop_trim,
            skip_special_tokens=fields.skip_special_tokens,
            opens_text=options.opens_text,
            parser=options.parser,
        )
        seed = options.seed
        if seed is None:
            seed = self._seeds.getrandbits(64)
        choices = [_choice(request, seed, index) for index in range(fields.n)]
        return [Detokenizer(choice, text_options, self.tokenizer) for choice in choices]

    def _max_new_tokens(self, cap: int | None, prompt_len: int, prompt_field: str) -> int:
        room = self.max_len - prompt_len
        least_room = 0 if cap == 0 else 1
        if room < least_room:
            raise ContextLengthError(prompt_field, self.max_len, prompt_len)
        return room if cap is None else min(cap, room)

    async def _grammar(self, fields: SamplingFields, options: RequestOptions) -> str:
        key = id(fields)
        if key not in self._grammars:
            self._grammars[key] = options.grammar or await grammars.from_fields(fields)
        grammar = self._grammars[key]
        if not grammar:
            return ""
        if fields.ignore_eos:
            problem = f"cannot be used with {grammar.field}, as a grammar ends with the end token"
            raise RequestError("ignore_eos", problem)
        return grammar.grammar

    def _check_ids(self, ids: list[int], field: str) -> None:
        if ids and max(ids) >= self._vocab_size:
            problem = f"has the token id {max(ids)}, but the vocabulary has {self._vocab_size}"
            raise RequestError(field, problem)

    def _sampling(self, fields: SamplingFields, options: RequestOptions, max_new_tokens: int) -> Sampling:
        def setting(name: str, neutral: float) -> float:
            """The request's value, or else the model's default."""
            value = getattr(fields, name)
            if value is None:
                value = self.tokenizer.sampling_defaults.get(name, neutral)
            return float(value)

        biases = {int(token): value for token, value in fields.logit_bias.items()}
        self._check_ids(fields.stop_token_ids, "stop_token_ids")
        self._check_ids(list(biases), "logit_bias")
        if fields.min_new_tokens > max_new_tokens:
            problem = f"is {fields.min_new_tokens}, over the limit of {max_new_tokens} tokens"
            raise RequestError("min_new_tokens", problem)

        temperature = setting("temperature", 1)
        if temperature < _GREEDY_BELOW:
            temperature = 0.0
        stop_token_ids = list(fields.stop_token_ids)
        if not fields.ignore_eos:
            stop_token_ids += [id for id in self.tokenizer.eos_token_ids if id < self._vocab_size]
        max_draft_tokens = _MAX_DRAFT_TOKENS
        if fields.max_draft_tokens is not None:
            max_draft_tokens = min(fields.max_draft_tokens, _MAX_DRAFT_TOKENS)
        return Sampling(
            max_new_tokens,
            temperature=temperature,
            top_k=max(int(setting("top_k", 0)), 0),
            top_p=setting("top_p", 1),
            min_p=setting("min_p", 0),
            stop_token_ids=tuple(stop_token_ids),
            min_new_tokens=fields.min_new_tokens,
            repetition_penalty=setting("repetition_penalty", 1),
            frequency_penalty=fields.frequency_penalty,
            presence_penalty=fields.presence_penalty,
            bias_tokens=tuple(biases),
            bias_values=tuple(biases.values()),
            logprobs=-1 if options.top_logprobs is None else options.top_logprobs,
            max_draft_tokens=max_draft_tokens,
            logprobs_after_temperature=fields.logprobs_after_temperature,
        )


def _choice(request: Request, seed: int, index: int) -> Request:
    """Choice i is what seed + i gives alone. Only the first computes the prompt's logprobs."""
    signed_seed = (seed + index + 2**63) % 2**64 - 2**63
    sampling = dataclasses.replace(request.sampling, seed=signed_seed)
    echo_from = request.echo_from if index == 0 else 0
    return dataclasses.replace(request, sampling=sampling, echo_from=echo_from)
