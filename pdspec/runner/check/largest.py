"""Runs the largest steps that the scheduler can make, so that no request is the first to need their memory.

The made-up requests are granted no pages. All their KV goes to the padding page, so a pool of any size will do.
"""

import contextlib
import gc
from collections.abc import Iterator

import torch

from pdspec.cache.pool import allocate
from pdspec.core import progress
from pdspec.core.errors import ConfigError
from pdspec.core.request import MAX_TOP_LOGPROBS, Sampling
from pdspec.core.step import NewRequest, Phase, SchedulerEntry, SchedulerOutput
from pdspec.kernels.interface import Kernels
from pdspec.runner.assembly import Networks
from pdspec.runner.check.kernels import require_alive
from pdspec.runner.check.steps import made_up_tree
from pdspec.runner.runner import Runner
from pdspec.runner.sizes import Sizes

# Without chunks, only the pool bounds a step. This many prompt tokens are tried, or one full context if that is more.
_UNCHUNKED_TOKENS = 32768
_EVERY_OPTION = Sampling(1, temperature=1.0, top_k=50, top_p=0.9, frequency_penalty=1.0, logprobs=MAX_TOP_LOGPROBS)


@progress.stage("Running the largest steps")
def run_largest_steps(runner: Runner, sizes: Sizes) -> None:
    for scheduler_output in (_largest_decode(sizes), _largest_prefill(sizes)):
        runner.launch(scheduler_output).wait()


@progress.stage("Measuring the memory of the largest steps")
def working_bytes(networks: Networks, kernels: Kernels) -> int:
    """What a GPU needs beside its weights and its pool: the requests' tables, activations, and room for graphs."""
    sizes = networks.sizes
    device = kernels.device
    pool = allocate(0, sizes.page_bytes, device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    at_rest = torch.cuda.memory_reserved(device)

    runner = networks.assemble(pool, kernels).runner
    with_tables = torch.cuda.memory_reserved(device)
    runner.launch(_largest_decode(sizes)).wait()
    decode = torch.cuda.max_memory_reserved(device) - with_tables
    runner.launch(_largest_prefill(sizes)).wait()
    eager = torch.cuda.max_memory_reserved(device) - at_rest

    del runner
    gc.collect()
    # Graphs keep memory of their own, which eager steps cannot borrow: about what the largest of them needs.
    return eager + decode if sizes.config.device.graph_sizes else eager


@contextlib.contextmanager
def explained(sizes: Sizes, device: torch.device, when: str, more_flags: str = "") -> Iterator[None]:
    """Turns running out of memory, or a fault on the device, into an error that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        scheduler = sizes.config.scheduler
        raise ConfigError(
            f"{device} ran out of memory {when}. The largest step has {_prompt_tokens(sizes)} prompt tokens, and "
            f"{scheduler.max_running} requests of {sizes.nodes} tokens each. Lower {more_flags}"
            "--chunked-prefill-size, --max-running-requests or --speculative-num-draft-tokens"
        ) from error
    except RuntimeError:
        require_alive(device, f"a step of the launch check, {when},")
        raise


def _largest_decode(sizes: Sizes) -> SchedulerOutput:
    return _full_batch(sizes, [])


def _largest_prefill(sizes: Sizes) -> SchedulerOutput:
    """A full chunk, in as few prompts as the context allows, beside as many decoding requests as may run."""
    num_tokens = _prompt_tokens(sizes)
    longest = sizes.context_length
    return _full_batch(sizes, [min(longest, num_tokens - first) for first in range(0, num_tokens, longest)])


def _prompt_tokens(sizes: Sizes) -> int:
    config = sizes.config
    limits = [
        config.scheduler.chunk_size,
        config.scheduler.max_running * sizes.context_length,
        max(_UNCHUNKED_TOKENS, sizes.context_length),
    ]
    if config.memory.max_tokens:
        limits.append(config.memory.max_tokens)
    return min(limits)


def _full_batch(sizes: Sizes, chunks: list[int]) -> SchedulerOutput:
    """As many requests as may run, of which the first reaches the last position."""
    next_tree_size = sizes.tree.num_draft_tokens if sizes.tree else 0
    num_draft_tokens = sizes.nodes - 1
    tree = made_up_tree(num_draft_tokens, sizes.target.vocab_size)
    new_requests = []
    entries = []
    for req_index in range(sizes.config.scheduler.max_running):
        each = SchedulerEntry(
            req_index,
            1,
            num_draft_tokens,
            next_tree_size=next_tree_size,
            tree=tree,
            penalised=True,
            logprobs=MAX_TOP_LOGPROBS,
        )
        if req_index < len(chunks):
            each = SchedulerEntry(
                req_index, chunks[req_index], next_tree_size=next_tree_size, penalised=True, logprobs=MAX_TOP_LOGPROBS
            )
        computed = 0 if req_index else sizes.context_length - each.num_scheduled_tokens
        new_requests.append(
            NewRequest(req_index, [0], computed, _EVERY_OPTION, draft_computed=computed + sizes.draft_slots_ahead)
        )
        entries.append(each)
    phase = Phase.PROMPT if chunks else Phase.DECODE
    return SchedulerOutput.of(new_requests, (), entries, phase, sizes.tree.steps if sizes.tree else 0)
