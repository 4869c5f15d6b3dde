"""What the chat dialects share: each fills in one `Conversation`, which is served in one way."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from pdspec.api import grammars
from pdspec.api.fields import MAX_SCHEMA_BYTES, Body, GenerationFields, JsonObject, Source
from pdspec.api.frontend import Frontend
from pdspec.api.generation import PromptSpec, RequestOptions, ServedModel
from pdspec.api.images.loader import check_sources
from pdspec.api.live_request import LiveRequest
from pdspec.api.origin import Origin
from pdspec.api.prompts import COUNTED_CONTEXTS, Prompt
from pdspec.api.threads import HUGE, run_for_body
from pdspec.core.errors import ContextLengthError, RequestError
from pdspec.text import chat
from pdspec.text.conversation import Conversation, Thinking
from pdspec.text.grammars import FieldGrammar
from pdspec.text.template_traits import THINKING_SWITCHES

MAX_TOOLS = 128
MAX_TURNS = 65536  # and parts of one

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
# Some gateways keep a long signature in the id of a call.
CallId = Source
ImageDetail = Literal["auto", "low", "high", "original"]
ToolMode = Literal["auto", "none", "required"]


class ConversationFields(GenerationFields):
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    @abstractmethod
    def conversation(self) -> Conversation: ...

    @abstractmethod
    def token_limit(self) -> int | None: ...

    def num_top_logprobs(self) -> int | None:
        """None for no logprobs at all."""
        return None


async def start_conversation(frontend: Frontend, body: ConversationFields, origin: Origin) -> LiveRequest:
    async def render(model: ServedModel) -> list[PromptSpec]:
        content = await grammars.from_fields(body)
        return [await run_for_body(prompt_spec, body, content, model)]

    return await frontend.start(origin, body, body.n, render)


def prompt_spec(body: ConversationFields, content: FieldGrammar | None, model: ServedModel) -> PromptSpec:
    """`content` is the grammar of the response's content. It blocks."""
    conversation = _with_template_kwargs(body)
    check_sources(conversation.images, model.tokenizer)
    _check_length(conversation, model)
    prepared = chat.prepare(conversation, content, model.tokenizer)
    options = RequestOptions(
        body.token_limit(),
        seed=body.seed,
        cache_salt=body.salt,
        top_logprobs=body.num_top_logprobs(),
        grammar=prepared.grammar,
        parser=prepared.parser_options,
        opens_text=not conversation.continue_final_turn,
    )
    prompt = Prompt(prepared.prompt, conversation.field, chat=True, images=conversation.images)
    return PromptSpec(prompt, body, options)


def chat_prompt(body: ConversationFields, model: ServedModel) -> Prompt:
    """The prompt that the request would have. It blocks."""
    return prompt_spec(body, grammars.from_fields_blocking(body), model).prompt


async def count_tokens(frontend: Frontend, body: ConversationFields) -> int:
    """A history that has outgrown the context is counted too, as its client needs to know by how much."""
    model = await frontend.choose_model(body.model)
    prompt = await run_for_body(chat_prompt, body, model)
    return len(await model.tokens_to_count(prompt, body.salt))


def check_size(tools: Sequence[Body]) -> None:
    if sum(len(tool.model_dump_json(exclude_none=True)) for tool in tools) > MAX_SCHEMA_BYTES:
        raise RequestError("tools", f"are over the limit of {MAX_SCHEMA_BYTES} bytes")


def _check_length(conversation: Conversation, model: ServedModel) -> None:
    """Rendering copies a text several times, holding the GIL. So a huge one that cannot fit is refused before that.

    Only what every template shows is counted. It may trim a turn, and drop parts of the assistant's.
    """
    shown = [turn.content for turn in conversation.turns if turn.role != "assistant"]
    if sum(map(len, shown)) <= HUGE:
        return
    if model.tokenizer.is_far_over("\n".join(map(str.strip, shown)), COUNTED_CONTEXTS * model.max_len):
        raise ContextLengthError(conversation.field, model.max_len)


def _with_template_kwargs(body: ConversationFields) -> Conversation:
    conversation = body.conversation()
    variables = conversation.template_variables | body.chat_template_kwargs
    thinking = _switch_thinking(conversation.thinking, body.chat_template_kwargs)
    return replace(conversation, template_variables=variables, thinking=thinking)


def _switch_thinking(thinking: Thinking, kwargs: JsonObject) -> Thinking:
    """The template's own switch counts too. Where the two disagree, thinking is off."""
    switches = [kwargs[name] for name in THINKING_SWITCHES if isinstance(kwargs.get(name), bool)]
    if not switches:
        return thinking
    return replace(thinking, enabled=all(switches) and thinking.enabled is not False)
