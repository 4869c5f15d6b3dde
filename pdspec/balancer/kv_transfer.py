"""The balancer's part in a KV transfer. core/messages.py shows the sequence of messages."""

import asyncio

from pdspec.balancer.attempt import Attempt, WorkerLostError
from pdspec.balancer.request_state import RequestState, Stage
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core import messages as m

_RENEWALS_IN_A_LEASE = 3


async def transfer_kv(
    state: RequestState,
    attempt: Attempt,
    prefill: WorkerClient,
    decode: WorkerClient,
) -> m.Pulled | None:
    """From prefill's start until decode has been told to go on. None if the first token was also the last."""
    first_token = -1  # as KvTransfer has it until the last run of pages
    lease_seconds = 0.0
    renewing: asyncio.Task[None] | None = None
    try:
        while True:
            event = await attempt.expect(m.Tokens, m.Leased, m.Pulled)
            if isinstance(event, m.Pulled):
                break
            if isinstance(event, m.Leased):
                kv_transfer = m.KvTransfer(
                    prefill.info.endpoint, event.first_page, event.pages, first_token, event.states
                )
                decode.send(m.Pull(attempt.id, kv_transfer))
                lease_seconds = event.seconds
                if not renewing:
                    renewing = asyncio.create_task(_renew(attempt.id, prefill, lease_seconds))
            elif isinstance(event, m.Tokens):
                attempt.join(prefill, load=0)  # it has nothing left to compute
                if not state.commit(event, next_stage=Stage.TRANSFERRING):
                    return None
                first_token = event.tokens[0]
    finally:
        if renewing:
            renewing.cancel()
    intact = await _end_lease(attempt, prefill, lease_seconds)
    decode.send(m.Confirm(attempt.id, intact))
    attempt.leave(prefill)
    return event


async def _renew(id: str, prefill: WorkerClient, lease_seconds: float) -> None:
    """Needs no limit: decode has its own deadline, and sends Pulled either way."""
    while True:
        await asyncio.sleep(lease_seconds / _RENEWALS_IN_A_LEASE)
        prefill.send(m.Renew(id))


async def _end_lease(attempt: Attempt, prefill: WorkerClient, lease_seconds: float) -> bool:
    """Whether prefill vouches that the pages were this request's until after they were read."""
    prefill.send(m.EndLease(attempt.id))
    try:
        async with asyncio.timeout(lease_seconds):
            ended = await attempt.expect(m.LeaseEnded)
    except TimeoutError:
        return False
    except WorkerLostError as error:
        if error.client is not prefill:
            raise
        return False
    return ended.intact
