"""What every dialect calls to start a request."""

import asyncio
import functools
import random
import time
from collections.abc import Awaitable, Callable

from pdspec.api.admission import Admission, Ticket
from pdspec.api.fields import MAX_PROMPTS, RequestFields
from pdspec.api.generation import PromptSpec, ServedModel
from pdspec.api.images.layouts import Layouts
from pdspec.api.images.loader import ImageLoader
from pdspec.api.live_request import LiveRequest, Traffic
from pdspec.api.origin import Origin
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.core.errors import OverloadedError, RequestError, UnavailableError
from pdspec.text.tokenizer import Tokenizer

# Makes a request's prompts for a given model, as a chat template does.
Render = Callable[[ServedModel], Awaitable[list[PromptSpec]]]

_DRAIN_POLL_SECONDS = 0.05

_tokenizer_for = functools.lru_cache(maxsize=4)(Tokenizer)


class Frontend:
    def __init__(self, dispatcher: Dispatcher, random_seed: int | None) -> None:
        self.dispatcher = dispatcher
        self.traffic = Traffic()
        self.closing = False
        self._admission = Admission(dispatcher.config.max_waiting, dispatcher.config.max_held_image_bytes)
        self._layouts = Layouts(dispatcher)
        self._seeds = random.Random(random_seed)
        self._loading = asyncio.Lock()
        dispatcher.metrics.waiting.set_function(lambda: self.waiting)

    @property
    def live(self) -> set[LiveRequest]:
        return self.traffic.live

    @property
    def waiting(self) -> int:
        """How many choices have no token yet."""
        return self._admission.waiting

    async def start(
        self,
        origin: Origin,
        body: RequestFields,
        num_choices: int,
        specs: list[PromptSpec] | Render,
    ) -> LiveRequest:
        """Admits a request, chooses its model, and sends its choices to workers.

        The prompts are made again if the model is replaced meanwhile, as in an upgrade.
        """
        with self._admit(origin, num_choices) as ticket:
            while True:
                model = await self.choose_model(body.model, ticket)
                own_specs = specs if isinstance(specs, list) else await specs(model)
                prompts = await model.prepare(own_specs)
                # That can take seconds, and a draining worker waits only for requests that it has been sent.
                if not self.dispatcher.registry.is_replaced(model.key):
                    break
            self.check_open()
            return LiveRequest(
                origin,
                model,
                prompts,
                dispatcher=self.dispatcher,
                traffic=self.traffic,
                ticket=ticket,
                timeout=body.timeout,
            )

    def check_open(self) -> None:
        if self.closing:
            raise UnavailableError("this server is shutting down")

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and gives live ones `seconds` to finish. The rest are told why they end."""
        self.closing = True
        deadline = time.monotonic() + seconds
        while self.live and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        for live in self.live:
            live.fail(UnavailableError("this server shut down before the response was complete"))

    def _admit(self, origin: Origin, num_choices: int) -> Ticket:
        """Comes before any tokenising, so that a flood is refused before it has cost much."""
        self.check_open()
        if num_choices > MAX_PROMPTS:
            problem = f"makes {num_choices} choices in all, and the limit is {MAX_PROMPTS}"
            raise RequestError("n", problem)
        try:
            return self._admission.admit(origin, num_choices)
        except OverloadedError:
            self.dispatcher.metrics.choices.labels("rejected").inc()
            raise

    async def choose_model(self, name: str | None, ticket: Ticket | None = None) -> ServedModel:
        group = self.dispatcher.choose_group(name)
        async with self._loading:
            tokenizer = await asyncio.to_thread(_tokenizer_for, group.text)
        images = ImageLoader(self._layouts, group, tokenizer, self.dispatcher.config.image_hosts, ticket)
        return ServedModel(group, name, tokenizer, images, self._seeds)
