"""The balancer's part in a hand-over. core/messages.py shows the exchange."""

import asyncio

from pdspec.balancer.attempt import Exchange, WorkerLostError
from pdspec.balancer.request_state import TRANSFERRING, Journey
from pdspec.balancer.worker_client import Link
from pdspec.core import messages as m


async def hand_over(journey: Journey, exchange: Exchange, prefill: Link, decode: Link) -> m.Pulled | None:
    """From prefill's start until decode has been told to go on. None if the first token was also the last."""
    first_token, renewing, lease_seconds = -1, None, 0.0
    try:
        while not isinstance(event := await exchange.expect(m.Tokens, m.Leased, m.Pulled), m.Pulled):
            if isinstance(event, m.Leased):
                handoff = m.Handoff(prefill.info.endpoint, event.first_page, event.pages, first_token)
                decode.send(m.Pull(exchange.id, handoff))
                lease_seconds = event.seconds
                renewing = renewing or asyncio.create_task(_renew(exchange.id, prefill, lease_seconds))
            elif isinstance(event, m.Tokens):
                exchange.join(prefill, load=0)
                if not journey.commit(event, then=TRANSFERRING):
                    return None
                first_token = event.tokens[0]
    finally:
        if renewing:
            renewing.cancel()
    decode.send(m.Confirm(exchange.id, await _end_lease(exchange, prefill, lease_seconds)))
    exchange.leave(prefill)
    return event


async def _renew(id: str, prefill: Link, seconds: float) -> None:
    while True:  # decode has its own deadline, and answers either way
        await asyncio.sleep(seconds / 3)
        prefill.send(m.Renew(id))


async def _end_lease(exchange: Exchange, prefill: Link, seconds: float) -> bool:
    """Whether prefill vouches that the pages were this request's until after they were read."""
    prefill.send(m.EndLease(exchange.id))
    try:
        async with asyncio.timeout(seconds):
            return (await exchange.expect(m.LeaseEnded)).intact
    except TimeoutError:
        return False
    except WorkerLostError as error:
        if error.link is not prefill:
            raise
        return False
