"""Compares recorded steps with eager ones, on the real weights: CUDA's graphs, or on CPU the native replay.

Both sides run the same kernels at the same padded shapes, so they should be equal bit for bit. A
collective may round differently inside a graph, so numbers have a tolerance, and tokens are sampled so hot
that rounding does not choose them. It can still choose a token's experts, so their tolerance is wider.
"""

import copy
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.cache.pool import views
from pdspec.core import progress
from pdspec.core.errors import PdspecError
from pdspec.core.images import Image
from pdspec.core.request import Sampling
from pdspec.core.step import NewRequest, PageGrant, Phase, SchedulerEntry, SchedulerOutput, StateGrant, Tree
from pdspec.kernels.interface import Kernels
from pdspec.kernels.quantized import FP8
from pdspec.runner.assembly import Networks
from pdspec.runner.check.fallback import Proven, on_any_rank
from pdspec.runner.check.kernels import require_alive, summary
from pdspec.runner.check.trial import error_of
from pdspec.runner.graphs import Recorder
from pdspec.runner.runner import Runner
from pdspec.runner.sizes import Sizes
from pdspec.runner.step import Shape

log = logging.getLogger(__name__)

# The sampler's noise then decides each token. A draft model shares that noise, so its tokens are accepted.
_TEMPERATURE = 1e4
_LONGEST_PROMPT = 5
_WATCHED_STATE_PAGES = 8  # the last, which hold the windows. An error anywhere else shows in them a step later
# In tolerances. Another expert replaces only a token's least one, while a stale input changes all of its values.
_REROUTED_ERROR = 4


class _Observed(NamedTuple):
    """What one step gave, and what it left in the pool."""

    step: str
    tokens: list[list[int]]
    trees: list[list[int]]
    logprobs: Tensor
    kv: tuple[Tensor, ...]


@progress.stage("Checking recorded steps")
def prove_replay(networks: Networks, pool: Tensor, proven: Proven) -> Proven:
    """The same kernels, or a copy of them that records nothing, if their recording of a forward pass is wrong."""
    kernels = proven.kernels
    forward = networks.sizes.model.forward
    if kernels.record(forward) is forward:  # as under tensor parallelism, so there are no other ranks to tell
        return proven
    plain = copy.copy(kernels)
    vars(plain)["record"] = lambda forward: forward
    expected = _observe(networks.assemble(pool, plain).runner, pool, networks.sizes, 2)
    try:
        actual = _observe(networks.assemble(pool, kernels).runner, pool, networks.sizes, 2)
        problem = _difference(actual, expected)
    except Exception as error:
        problem = summary(error)
    if not problem:
        return proven
    log.warning("The native replay failed the launch check: %s. Calling each kernel from Python instead", problem)
    plain.name = f"{kernels.name} (less replay)"
    return Proven(plain, (*proven.fallbacks, "replay"))


@progress.stage("Capturing and checking graphs")
def prove_graphs(
    runner: Runner, networks: Networks, pool: Tensor, proven: Proven, shapes: list[Shape], record: Recorder
) -> bool:
    """Has `runner` capture `shapes`, and says whether its graphs pass on every rank. If not, it must not be used."""
    if not proven.capturable:
        log.warning("No graph can hold PyTorch's attention or its delta net. Running every step eagerly")
        return False
    began = time.monotonic()
    kernels = proven.kernels
    try:
        runner.graphs.capture(shapes, record)
        problem = _graph_difference(runner, networks, pool, kernels)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        problem = summary(error)
        require_alive(kernels.device, f"a graph ({problem}), which --disable-cuda-graph avoids,")
        if networks.sizes.rank.size > 1:  # the other ranks may be inside a collective, so they cannot be told
            raise PdspecError(f"graphs failed the launch check: {problem}. Give --disable-cuda-graph") from error
    if on_any_rank(kernels, [bool(problem)])[0]:
        log.warning("Graphs failed the launch check: %s. Running every step eagerly", problem or "on another rank")
        return False
    log.info("Captured %d graphs, which passed the launch check, in %.0f s", len(shapes), time.monotonic() - began)
    return True


def _graph_difference(captured: Runner, networks: Networks, pool: Tensor, kernels: Kernels) -> str:
    shapes = captured.graphs.shapes
    eager = networks.assemble(pool, kernels).runner
    capturing = True  # a capture tries each shape out, which this side has no need of
    eager.graphs.capture(shapes, lambda function: lambda: None if capturing else function())
    capturing = False
    largest = max(shape.requests for shape in shapes if shape.phase is Phase.DECODE)
    problems = []
    for requests in sorted({1, min(3, largest), largest}):  # to the end, since every rank must take the same steps
        expected = _observe(eager, pool, networks.sizes, requests)
        actual = _observe(captured, pool, networks.sizes, requests)
        problems.append(_difference(actual, expected, _allowed_error(networks.sizes)))
    return next(filter(None, problems), "")


def _allowed_error(sizes: Sizes) -> float:
    """A lone rank has no collectives, so its routes are the same on both sides."""
    has_experts = any(network.moe for network in sizes.networks)
    return _REROUTED_ERROR if has_experts and sizes.rank.size > 1 else 1


def _difference(actual: list[_Observed], expected: list[_Observed], allowed: float = 1) -> str:
    for ours, theirs in zip(actual, expected, strict=True):
        matches = {
            "tokens": ours.tokens == theirs.tokens,
            "KV": error_of(ours.kv, theirs.kv) <= allowed,
            "logprobs": error_of(ours.logprobs, theirs.logprobs) <= allowed,
            "draft tokens": ours.trees == theirs.trees,
        }
        if wrong := [name for name, equal in matches.items() if not equal]:
            return f"{ours.step} differs from an eager one in its {' and '.join(wrong)}"
    return ""


@torch.inference_mode()
def _observe(runner: Runner, pool: Tensor, sizes: Sizes, requests: int) -> list[_Observed]:
    """Takes as many of `requests` as fit through a few steps, on pages that nobody holds yet, and clears those."""
    slots = _LONGEST_PROMPT + 2 + 3 * sizes.nodes + sizes.needs.lookahead
    kv_pages = -(-min(slots, sizes.slots) // sizes.page_size) * sizes.tables.count
    pages_each = kv_pages + sizes.tables.state_pages
    requests = min(requests, sizes.config.scheduler.max_running, (len(pool) - 1) // pages_each)
    if not requests:
        return []
    held = [range(1 + req_index * pages_each, 1 + (req_index + 1) * pages_each) for req_index in range(requests)]
    pages = [each[:kv_pages] for each in held]
    states = [each[kv_pages:] for each in held]
    watched = sorted({*pages[0], *pages[-1]})
    watched_states = sorted({*states[0][:1], *states[-1][: sizes.tables.snapshot_pages][-_WATCHED_STATE_PAGES:]})
    parts = views(pool, sizes.layout, sizes.rank)
    observed = []
    try:
        for name, scheduler_output in _scheduler_outputs(sizes, pages, states):
            step_output = list(runner.launch(scheduler_output).wait())
            logprobs = [each.logprob for output in step_output for each in output.token_logprobs]
            kv = [part[watched] for part in parts]
            if watched_states:
                kv.append(pool.view(torch.float32)[watched_states])
            observed.append(
                _Observed(
                    f"{name} for a batch of {requests}",
                    [list(output.tokens) for output in step_output],
                    [[*output.tree.tokens, *output.tree.parents] for output in step_output],
                    torch.tensor(logprobs).nan_to_num(),  # weights that give NaN are no fault of a recording's
                    tuple(_finite(part).cpu() for part in kv),
                )
            )
    finally:
        pool[1 : held[-1].stop].zero_()
    return observed


def _finite(pages: Tensor) -> Tensor:
    """FP8 is always finite, as it saturates."""
    return pages if pages.dtype == FP8 else pages.nan_to_num()


def _scheduler_outputs(sizes: Sizes, pages: list[range], states: list[range]) -> Iterator[tuple[str, SchedulerOutput]]:
    """A step of each phase, with uneven prompts and trees, and with and without logprobs and penalties."""
    req_indices = range(len(pages))
    vocab = sizes.target.vocab_size
    depth = sizes.tree.steps if sizes.tree else 0
    next_tree_size = sizes.tree.num_draft_tokens if sizes.tree else 0
    backlog = sizes.draft_slots_ahead
    grants = [PageGrant(req_index, 0, pages[req_index]) for req_index in req_indices]
    state_grants = [StateGrant(req_index, own) for req_index, own in enumerate(states) if own]
    new_requests = []
    prompts = []
    for req_index in req_indices:
        length = _LONGEST_PROMPT - req_index % 3
        tokens = [(101 * req_index + 37 * place + 11) % vocab for place in range(length + 1)]
        sampling = Sampling(sizes.context_length, _TEMPERATURE, seed=req_index, frequency_penalty=1.0, logprobs=0)
        images = [Image("", 0, 4, columns=2)] if req_index % 2 == 0 else []  # for their positions alone
        new_requests.append(NewRequest(req_index, tokens, 0, sampling, prompt_len=length, images=images))
        prompts.append(
            SchedulerEntry(
                req_index,
                length,
                next_tree_size=next_tree_size,
                draft_backlog=backlog,
                penalised=True,
                logprobs=0,
            )
        )
    yield "a prompt step", SchedulerOutput.of(new_requests, grants, prompts, Phase.PROMPT, depth, state_grants)

    if next_tree_size:
        arrived = [replace(each, computed=each.prompt_len, draft_computed=each.prompt_len) for each in new_requests]
        first_draft = SchedulerEntry(0, 0, samples=False, next_tree_size=next_tree_size, draft_backlog=backlog)
        entries = [replace(first_draft, req_index=req_index) for req_index in req_indices]
        resume = SchedulerOutput.of(arrived, grants, entries, Phase.RESUME, depth, state_grants)
        yield "a first draft after a KV transfer", resume

    # Two steps must stay within the context.
    most = min(next_tree_size or sizes.nodes - 1, sizes.context_length // 2)
    entries = []
    for req_index in req_indices:
        num_draft_tokens = max(most - req_index % 2, 0)
        tree = None if next_tree_size else made_up_tree(num_draft_tokens, vocab)
        entries.append(SchedulerEntry(req_index, 1, num_draft_tokens, next_tree_size=next_tree_size, tree=tree))
    with_options = [replace(each, penalised=True, logprobs=0) for each in entries]
    yield "a decode step with logprobs", SchedulerOutput.of(entries=with_options, phase=Phase.DECODE, depth=depth)
    if most:
        yield "a decode step with trees", SchedulerOutput.of(entries=entries, phase=Phase.DECODE, depth=depth)
    plain = [SchedulerEntry(req_index, 1) for req_index in req_indices]
    yield "a plain decode step", SchedulerOutput.of(entries=plain, phase=Phase.DECODE)


def made_up_tree(num_draft_tokens: int, vocab: int) -> Tree | None:
    """Each node has two children."""
    if not num_draft_tokens:
        return None
    return Tree(
        [draft_token % vocab for draft_token in range(num_draft_tokens)],
        [draft_token // 2 for draft_token in range(num_draft_tokens)],
    )
