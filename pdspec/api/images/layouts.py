"""The tokens that stand for each image, as a worker has reported them, and how they go into a prompt."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from pdspec.api.images.files import KeyedFile
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.registry import ModelKey
from pdspec.core.errors import RequestError
from pdspec.core.images import Image
from pdspec.text.tokenizer import Tokenizer

_REMEMBERED = 16384  # images


class Layout(NamedTuple):
    runs: tuple[tuple[int, int], ...]  # a token, and how many times it comes
    columns: int

    @property
    def length(self) -> int:
        return sum(count for _, count in self.runs)

    def tokens(self) -> list[int]:
        return [token for token, count in self.runs for _ in range(count)]


class Layouts:
    """One for each server. An agent sends its whole history at each turn, and only the newest image is new."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._known: OrderedDict[tuple[ModelKey, str], Layout] = OrderedDict()  # least recently used first

    async def find(self, model: ModelKey, image: KeyedFile, neighbours: Sequence[str], tokenizer: Tokenizer) -> Layout:
        """`neighbours` are the keys of all the images in its prompt."""
        layout = self._known.pop((model, image.key), None)
        if layout is None:
            reported = await self._dispatcher.preprocess(model, image.key, image.file, neighbours)
            tokens = await asyncio.to_thread(tokenizer.encode, reported.text, False)
            runs = tuple((token, len(list(run))) for token, run in itertools.groupby(tokens))
            layout = Layout(runs, reported.columns)
        self._known[model, image.key] = layout
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        return layout


def expand(
    tokens: list[int], placeholder: int, files: Sequence[KeyedFile], layouts: Sequence[Layout], field: str
) -> tuple[list[int], tuple[Image, ...]]:
    """`tokens` has one placeholder for each image. Or it has all their tokens already, as /tokenize gives them."""
    num_placeholders = tokens.count(placeholder)
    is_expanded = num_placeholders != len(files)
    mismatch = RequestError(field, f"has {num_placeholders} image placeholders, for {len(files)} images")
    expanded: list[int] = []
    images = []
    read = 0
    for (key, file), layout in zip(files, layouts, strict=True):
        own = layout.tokens()
        first = own.index(placeholder)
        last = len(own) - own[::-1].index(placeholder)
        try:
            found = tokens.index(placeholder, read)
        except ValueError:
            raise mismatch from None
        replaced = slice(found - first, found - first + len(own)) if is_expanded else slice(found, found + 1)
        if is_expanded and (replaced.start < read or tokens[replaced] != own):
            raise mismatch
        expanded += tokens[read : replaced.start]
        images.append(Image(key, len(expanded) + first, len(expanded) + last, layout.columns, file))
        expanded += own
        read = replaced.stop
    if placeholder in tokens[read:]:
        raise mismatch
    return expanded + tokens[read:], tuple(images)
