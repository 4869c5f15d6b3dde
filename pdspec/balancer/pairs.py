"""Which prefill workers each decode worker can read from. A pair is used once a small transfer has shown that."""

import asyncio
import logging

from pdspec.balancer.attempt import Exchange
from pdspec.balancer.worker_client import Link
from pdspec.core import messages as m
from pdspec.core.errors import PdspecError
from pdspec.core.worker import DECODE, PREFILL

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_UNTRIED = "their first transfer is under way"

_Pair = tuple[Link, Link]


class Pairs:
    def __init__(self) -> None:
        self._problems: dict[_Pair, str] = {}  # empty for a pair that works
        self._canaries: dict[_Pair, asyncio.Task[None]] = {}

    def partners(self, decode: Link) -> list[Link]:
        return [
            pair[0] for pair, problem in self._problems.items() if pair[1] is decode and not problem and pair[0].usable
        ]

    @property
    def settled(self) -> bool:
        return _UNTRIED not in self._problems.values()

    def problems(self) -> list[str]:
        return [_describe(pair, problem) for pair, problem in self._problems.items() if problem]

    def add(self, link: Link, others: list[Link]) -> None:
        for prefill, decode in (pair for other in others for pair in ((link, other), (other, link))):
            if (prefill.info.role, decode.info.role) != (PREFILL, DECODE):
                continue
            if differences := prefill.info.fingerprint.differences(decode.info.fingerprint):
                self._note((prefill, decode), ", ".join(differences))
            else:
                self.doubt(prefill, decode, _UNTRIED)

    def remove(self, link: Link) -> None:
        for pair in [pair for pair in self._problems if link in pair]:
            del self._problems[pair]
            if canary := self._canaries.pop(pair, None):
                canary.cancel()

    def doubt(self, prefill: Link, decode: Link, problem: str) -> None:
        """Sets a pair aside until it passes a canary transfer."""
        if (pair := (prefill, decode)) not in self._canaries and not prefill.lost and not decode.lost:
            self._problems[pair] = problem
            self._canaries[pair] = asyncio.create_task(self._try(pair))

    async def _try(self, pair: _Pair) -> None:
        while problem := await _canary(*pair):
            self._note(pair, f"a transfer failed: {problem}")
            await asyncio.sleep(_RETRY_SECONDS)
        self._problems[pair] = ""
        del self._canaries[pair]

    def _note(self, pair: _Pair, problem: str) -> None:
        if self._problems.get(pair) != problem:
            log.warning("%s", _describe(pair, problem))
        self._problems[pair] = problem


async def _canary(prefill: Link, decode: Link) -> str:
    with Exchange("canary") as exchange:
        exchange.join(decode)
        decode.send(m.Probe(exchange.id, prefill.info.endpoint))
        try:
            return (await exchange.expect(m.Pulled)).error
        except PdspecError as error:
            return str(error)


def _describe(pair: _Pair, problem: str) -> str:
    return f"prefill {pair[0].url} and decode {pair[1].url} are not paired: {problem}"
