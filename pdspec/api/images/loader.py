"""Puts the images of one HTTP request into its prompts."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TypeVar

from pdspec.api.admission import Ticket
from pdspec.api.images.files import KeyedFile, read_file
from pdspec.api.images.layouts import Layout, Layouts, expand
from pdspec.api.prompts import Prompt
from pdspec.balancer.registry import Group
from pdspec.core.errors import ContextLengthError, ImageError, RequestError
from pdspec.core.images import MAX_IMAGES, MAX_REQUEST_BYTES, Image
from pdspec.text.images import ImageSource
from pdspec.text.tokenizer import Tokenizer

_AT_ONCE = 4  # of one request's images

_Result = TypeVar("_Result")


def check_sources(sources: Sequence[ImageSource], tokenizer: Tokenizer) -> None:
    if sources and not tokenizer.image_placeholder:
        raise RequestError(sources[0].field, "is an image, and this model is served for text alone")
    if len(sources) > MAX_IMAGES:
        raise RequestError(sources[MAX_IMAGES].field, f"is over the limit of {MAX_IMAGES} images in a prompt")


class ImageLoader:
    def __init__(
        self, layouts: Layouts, group: Group, tokenizer: Tokenizer, hosts: Collection[str], ticket: Ticket | None
    ) -> None:
        """A request that only counts tokens has no `ticket`."""
        self._ticket = ticket
        self._num_bytes = 0  # of the files that it has read
        self._layouts = layouts
        self._model = group.model
        self._tokenizer = tokenizer
        self._max_len = group.max_len
        self._hosts = hosts
        self._files: dict[tuple[str, bool, str], KeyedFile] = {}  # the prompts of a batch often share one

    async def expand(
        self, prompt: Prompt, tokens: list[int], salt: str, max_tokens: int
    ) -> tuple[list[int], tuple[Image, ...]]:
        """The prompt's `tokens` with those of its images. It gives up once the images alone pass `max_tokens`."""
        sources = prompt.images
        check_sources(sources, self._tokenizer)
        if not self._tokenizer.image_placeholder:
            return tokens, ()
        # Every file is checked before any is decoded.
        files = await _for_each(sources, lambda index: self._read(sources[index], salt))
        keys = [file.key for file in files]
        num_tokens = 0

        async def find_layout(index: int) -> Layout:
            nonlocal num_tokens
            layout = await self._layouts.find(self._model, files[index], keys, self._tokenizer)
            num_tokens += layout.length
            if num_tokens > max_tokens:
                raise ContextLengthError(prompt.field, self._max_len)
            return layout

        layouts = await _for_each(sources, find_layout)
        placeholder = self._tokenizer.added_tokens[self._tokenizer.image_placeholder]
        return expand(tokens, placeholder, files, layouts, prompt.field)

    async def _read(self, source: ImageSource, salt: str) -> KeyedFile:
        name = source.url, source.low_detail, salt
        if name in self._files:
            return self._files[name]
        keyed = await read_file(source, salt, self._hosts)
        self._num_bytes += len(keyed.file.data)
        if self._num_bytes > MAX_REQUEST_BYTES:
            raise ImageError(f"takes the request's images over the limit of {MAX_REQUEST_BYTES} bytes")
        if self._ticket:
            self._ticket.hold_image(len(keyed.file.data))
        return self._files.setdefault(name, keyed)


async def _for_each(sources: Sequence[ImageSource], work: Callable[[int], Awaitable[_Result]]) -> list[_Result]:
    """`work` takes each one's index. An error names the first part at fault."""
    results = []
    for start in range(0, len(sources), _AT_ONCE):
        indices = range(start, min(start + _AT_ONCE, len(sources)))
        outcomes = await asyncio.gather(*map(work, indices), return_exceptions=True)
        for index, outcome in zip(indices, outcomes, strict=True):
            if isinstance(outcome, ImageError):
                raise RequestError(sources[index].field, str(outcome))
            if isinstance(outcome, BaseException):
                raise outcome
            results.append(outcome)
    return results
