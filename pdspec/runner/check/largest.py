"""Runs the largest steps that the scheduler can plan, so that no request is the first to need their memory.

The made-up requests are granted no pages. All their KV goes to the padding page, so a pool of any size will do.
"""

import contextlib
import gc
from collections.abc import Iterator

import torch

from pdspec.cache.pool import allocate
from pdspec.core.errors import ConfigError
from pdspec.core.request import MOST_ALTERNATIVES, Sampling
from pdspec.core.step import Phase, Plan, Seating, Work
from pdspec.kernels.interface import Kernels
from pdspec.runner.assembly import Networks
from pdspec.runner.check.kernels import require_alive
from pdspec.runner.check.steps import made_up_tree
from pdspec.runner.runner import Runner
from pdspec.runner.sizes import Sizes

# Without chunks, only the pool bounds a step. This many prompt tokens are tried, or one whole context if that is more.
_UNCHUNKED_ROWS = 32768
_EVERY_OPTION = Sampling(1, temperature=1.0, top_k=50, top_p=0.9, frequency_penalty=1.0, logprobs=MOST_ALTERNATIVES)


def run_largest_steps(runner: Runner, sizes: Sizes) -> None:
    for plan in (_decode_plan(sizes), _prompt_plan(sizes)):
        runner.launch(plan).land()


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
    runner.launch(_decode_plan(sizes)).land()
    decode = torch.cuda.max_memory_reserved(device) - with_tables
    runner.launch(_prompt_plan(sizes)).land()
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
            f"{device} ran out of memory {when}. The largest step has {_prompt_rows(sizes)} prompt tokens, and "
            f"{scheduler.max_running} requests of {sizes.nodes} tokens each. Lower {more_flags}"
            "--chunked-prefill-size, --max-running-requests or --speculative-num-draft-tokens"
        ) from error
    except RuntimeError:
        require_alive(device, f"a step of the launch check, {when},")
        raise


def _decode_plan(sizes: Sizes) -> Plan:
    return _plan(sizes, [])


def _prompt_plan(sizes: Sizes) -> Plan:
    """A full chunk, in as few prompts as the context allows, beside decoding requests in all the other seats."""
    rows = _prompt_rows(sizes)
    longest = sizes.context_length
    return _plan(sizes, [min(longest, rows - first) for first in range(0, rows, longest)])


def _prompt_rows(sizes: Sizes) -> int:
    config = sizes.config
    limits = [
        config.scheduler.chunk_rows,
        config.scheduler.max_running * sizes.context_length,
        max(_UNCHUNKED_ROWS, sizes.context_length),
    ]
    if config.memory.max_tokens:
        limits.append(config.memory.max_tokens)
    return min(limits)


def _plan(sizes: Sizes, chunks: list[int]) -> Plan:
    """Every seat is taken, and the first request reaches the last position."""
    drafts = sizes.tree.guesses if sizes.tree else 0
    guesses = sizes.nodes - 1
    tree = made_up_tree(guesses, sizes.target.vocab_size)
    seatings = []
    work = []
    for seat in range(sizes.config.scheduler.max_running):
        each = Work(seat, 1, guesses, drafts=drafts, tree=tree, penalised=True, logprobs=MOST_ALTERNATIVES)
        if seat < len(chunks):
            each = Work(seat, chunks[seat], drafts=drafts, penalised=True, logprobs=MOST_ALTERNATIVES)
        computed = 0 if seat else sizes.context_length - each.known
        seatings.append(Seating(seat, [0], computed, _EVERY_OPTION, absorbed=computed + sizes.lead))
        work.append(each)
    phase = Phase.PROMPT if chunks else Phase.DECODE
    return Plan.of(seatings, (), work, phase, sizes.tree.steps if sizes.tree else 0)
