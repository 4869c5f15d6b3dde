"""What the engine says about a step: each request's event, and a line for the log."""

import itertools
from collections.abc import Iterable

from pdspec.core.messages import Tokens
from pdspec.core.step import StepOutput
from pdspec.engine.stats import EngineStats
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.steps import Committed, Schedule


def token_events(
    schedule: Schedule, committed: Committed, step_output: StepOutput, stats: EngineStats
) -> Iterable[Tokens]:
    """One for each request that got tokens. A request's first also counts its prompt in `stats`."""
    entries = schedule.scheduler_output.entries
    batch = schedule.batch
    by_request = zip(batch, committed.tokens, entries.num_draft_tokens.tolist(), strict=True)
    events = [
        Tokens(each.id, tokens, num_draft_tokens, each.cached_tokens or 0, each.finished, each.queued_seconds)
        for each, tokens, num_draft_tokens in by_request
    ]
    for entry, logprobs in step_output.token_logprobs.items():
        events[entry].token_logprobs = tuple(logprobs[: committed.counts[entry]])
    for entry, echoed in step_output.echoed.items():
        if committed.live[entry]:
            batch[entry].echoed += echoed
    for entry in committed.first.nonzero()[0].tolist():
        events[entry].echoed = tuple(batch[entry].echoed)
        stats.prompt_tokens += len(batch[entry].request.tokens)
        stats.cached_tokens += events[entry].cached_tokens
    return itertools.compress(events, (entries.samples * committed.live).tolist())


def describe_step(schedule: Schedule, scheduler: Scheduler) -> str:
    """For the log of an incident. It holds no tokens."""
    scheduler_output = schedule.scheduler_output
    entries = scheduler_output.entries
    requests = []
    for entry, sequence in enumerate(schedule.batch):
        counts = f"{entries.num_scheduled_tokens[entry]} + {entries.num_draft_tokens[entry]}"
        requests.append(f"{sequence.id} ({counts} tokens at {scheduler.computed(sequence)})")
    step = f"a {scheduler_output.phase} step of {len(requests)} requests, drafting {scheduler_output.depth} deep"
    return f"{step}: {', '.join(requests)}"
