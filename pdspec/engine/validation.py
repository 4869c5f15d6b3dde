"""Checks a new request, and compiles its grammar without holding up the engine."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from pdspec.core.errors import RequestError
from pdspec.core.images import MAX_IMAGES
from pdspec.core.request import MAX_TOP_LOGPROBS, Request
from pdspec.core.worker import TextAssets, WorkerInfo
from pdspec.sampling.constraint import Constraint, Grammars
from pdspec.scheduling.sequence import Route, Sequence

# So that a few slow grammars hold up no others, and a flood of them does not take every core.
_THREADS = 16


@dataclass(frozen=True, slots=True)
class Compiled:
    id: str
    constraint: Future[Constraint]


class Compiler:
    def __init__(self, text: TextAssets, vocab_size: int, on_done: Callable[[Compiled], None]) -> None:
        self._grammars = Grammars(text, vocab_size)
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._on_done = on_done

    def start(self, sequence: Sequence) -> None:
        future = self._threads.submit(self._grammars.constrain, sequence.request)
        future.add_done_callback(lambda done: self._on_done(Compiled(sequence.id, done)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def check(request: Request, route: Route, info: WorkerInfo) -> None:
    """The balancer has checked all this for its users. Kernels trust their indices, so it is checked again."""
    tokens = request.tokens
    sampling = request.sampling
    if route is not Route.LOCAL and not info.endpoint.metadata:
        raise RequestError("route", "a colocated worker takes no part in KV transfers")
    if not 0 < request.prompt_len <= len(tokens) <= request.max_len:
        raise RequestError("tokens", "must be a prompt, then at most max_new_tokens more")
    ids = (*tokens, *sampling.bias_tokens, *sampling.stop_token_ids)
    if min(ids) < 0 or max(ids) >= info.vocab_size:
        raise RequestError("tokens", f"ids must be from 0 to {info.vocab_size - 1}")
    if len(sampling.bias_tokens) != len(sampling.bias_values):
        raise RequestError("logit_bias", "needs one value for each token")
    fewest_logprobs = 0 if request.echo_from else -1
    if not fewest_logprobs <= sampling.logprobs <= MAX_TOP_LOGPROBS:
        raise RequestError("logprobs", f"must be from 0 to {MAX_TOP_LOGPROBS}")
    needed = len(tokens) if route is Route.OUTBOUND else request.max_len
    if request.max_len > info.context_length or needed > info.pool_tokens:
        raise RequestError("tokens", f"{request.max_len} is more than this worker's context or KV pool holds")


def check_images(request: Request, placeholder: int | None, has_mrope: bool) -> None:
    if request.images and placeholder is None:
        raise RequestError("images", "this worker takes only text")
    if len(request.images) > MAX_IMAGES:
        raise RequestError("images", f"are over the limit of {MAX_IMAGES}")
    previous_end = 0
    for image in request.images:
        if not previous_end <= image.start < image.end <= request.prompt_len:
            raise RequestError("images", "must lie within the prompt, in order")
        is_grid = image.columns > 0 and (image.end - image.start) % image.columns == 0
        if has_mrope and not is_grid:
            raise RequestError("images", "must each be a whole grid of tokens")
        previous_end = image.end
