"""A model's text: chat template, tokenising, and the bytes of each token."""

import datetime
import functools
import json
import re
import secrets
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from pdspec.core.errors import RequestError
from pdspec.core.worker import TextAssets
from pdspec.text.lengths import LengthCheck

# Byte-level BPE spells printable bytes as themselves, and the rest as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {
    **{chr(byte): byte for byte in _PRINTABLE},
    **{chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)},
}
# transformers always defines tools and documents, and templates test them with `is none`.
_TEMPLATE_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
# A text with no more bytes for each token allowed is tokenised at once, as most prompts then need only one pass.
_UNCHECKED_BYTES_PER_TOKEN = 4

# In a text, it adds no token, and no token spans it. No client knows it.
TOKEN_BREAK = secrets.token_hex(16)


class Tokenizer:
    def __init__(self, assets: TextAssets) -> None:
        self.eos_token_ids = assets.eos_token_ids
        self.sampling_defaults: dict[str, Any] = json.loads(assets.sampling_defaults_json)
        self._tokenizer = tokenizers.Tokenizer.from_str(assets.tokenizer_json)
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = {id for id, token in added.items() if token.special}
        self.added_tokens = {token.content: id for id, token in added.items()}
        self.template_source = assets.chat_template
        self.tool_format = assets.tool_format
        self.image_placeholder = assets.image_placeholder
        self.has_template = bool(assets.chat_template)
        self._template: jinja2.Template | None = None
        self._variables = json.loads(assets.special_tokens_json)
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self._pieces: dict[int, bytes] = {}
        self._lengths = LengthCheck(self._tokenizer.get_vocab(), lambda text: self.encode(text, False))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form lets go of the GIL.
        first, *later = text.split(TOKEN_BREAK) if self.image_placeholder else [text]
        (encoding,) = self._tokenizer.encode_batch_fast([first], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if later:
            for encoding in self._tokenizer.encode_batch_fast(later, add_special_tokens=False):
                ids += encoding.ids
        return ids

    def encode_within(self, text: str, add_special_tokens: bool, limit: int) -> list[int] | None:
        """None for a text that is found to have over `limit` tokens. One that is a little over may be tokenised."""
        if self.is_far_over(text, limit):
            return None
        return self.encode(text, add_special_tokens)

    def is_far_over(self, text: str, limit: int) -> bool:
        """True only of a text with over `limit` tokens, and far cheaper than tokenising it."""
        if self.image_placeholder:
            text = text.replace(TOKEN_BREAK, "")
        unchecked_bytes = _UNCHECKED_BYTES_PER_TOKEN * limit
        is_short = len(text) <= unchecked_bytes and len(text.encode()) <= unchecked_bytes
        return not is_short and self._lengths.exceeds(text, limit)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        # The batch form lets go of the GIL.
        (text,) = self._tokenizer.decode_batch([ids], skip_special_tokens=skip_special_tokens)
        return str(text)

    def offsets(self, text: str, add_special_tokens: bool) -> list[tuple[int, int]]:
        """Each token's span of characters. Parts of one character share its span, and an added BOS has (0, 0)."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        spans: list[tuple[int, int]] = encoding.offsets
        return spans

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        if not self.has_template:
            raise RequestError("messages", "the model has no chat template; start its workers with --chat-template")
        if self.image_placeholder and self._needs_parts:
            messages = list(map(_with_parts, messages))
        return self._render(messages, variables)

    def piece(self, token: int, opening: bool = False) -> bytes:
        """What a token adds to a text. Some tokenizers drop its leading space where it is `opening` the text."""
        if opening:
            return self._decode([], token)
        if token not in self._pieces:
            self._pieces[token] = self._decode(self._anchor, token)
        return self._pieces[token]

    def vocabulary_entry(self, token: int) -> str:
        """As the tokenizer's file has it, such as `Ġthe`."""
        return self._tokenizer.id_to_token(token) or ""

    def spelling(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates show nothing of a content that is a string."""
        try:
            return "QUESTION" not in self._render([{"role": "user", "content": "QUESTION"}], {})
        except RequestError:
            return True

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        try:
            self._template = self._template or _compile(self.template_source)
            return self._template.render(_TEMPLATE_DEFAULTS | self._variables | variables, messages=messages)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError("messages", f"the chat template refused them: {error}") from error

    def _decode(self, before: list[int], token: int) -> bytes:
        prefix = self._tokenizer.decode(before, skip_special_tokens=False)
        text = self._tokenizer.decode([*before, token], skip_special_tokens=False)
        if "\ufffd" in text:  # part of a character: its bytes are in the token's spelling
            spelling = self.vocabulary_entry(token)
            if match := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF_CHARACTER for character in spelling):
                return bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
        return str(text[len(prefix) :]).encode()


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(message["content"], str):
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    return message


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that published templates expect."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals["raise_exception"] = raise_exception
    jinja.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    # {% generation %} marks spans for training, and renders as its contents.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    return jinja.from_string(source)
