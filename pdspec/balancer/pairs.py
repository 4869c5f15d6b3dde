"""Which prefill workers each decode worker can read from. A pair is used once a small transfer has shown that."""

import asyncio
import logging
from typing import NamedTuple

from pdspec.balancer.attempt import Attempt
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core import messages as m
from pdspec.core.errors import PdspecError
from pdspec.core.worker import DECODE, PREFILL

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_UNTRIED = "their first transfer is under way"


class _Pair(NamedTuple):
    prefill: WorkerClient
    decode: WorkerClient

    @property
    def serves_two_models(self) -> bool:
        """Whether they were evidently not meant for each other."""
        prefill = self.prefill.info
        decode = self.decode.info
        return prefill.model_name != decode.model_name and prefill.fingerprint.model != decode.fingerprint.model


class Pairs:
    def __init__(self) -> None:
        self._problems: dict[_Pair, str] = {}  # empty for a pair that works
        self._canaries: dict[_Pair, asyncio.Task[None]] = {}

    def partners(self, decode: WorkerClient) -> list[WorkerClient]:
        """The prefill workers that can take a prompt for this worker now."""
        return [
            pair.prefill
            for pair, problem in self._problems.items()
            if pair.decode is decode and not problem and pair.prefill.usable
        ]

    def working_with(self, client: WorkerClient) -> list[WorkerClient]:
        """The serving workers of the other role with which a transfer has worked."""
        pairs = [pair for pair, problem in self._problems.items() if client in pair and not problem]
        return [other for pair in pairs for other in pair if other is not client and other.usable]

    @property
    def settled(self) -> bool:
        return _UNTRIED not in self._problems.values()

    def problems(self) -> list[str]:
        """Workers of two models are a problem only while one of them has no partner."""
        paired = {client for pair, problem in self._problems.items() if not problem for client in pair}
        return [
            _describe(pair, problem)
            for pair, problem in self._problems.items()
            if problem and not (pair.serves_two_models and paired.issuperset(pair))
        ]

    def add(self, client: WorkerClient, others: list[WorkerClient]) -> None:
        for other in others:
            roles = (client.info.role, other.info.role)
            if roles == (PREFILL, DECODE):
                self._add_pair(client, other)
            elif roles == (DECODE, PREFILL):
                self._add_pair(other, client)

    def remove(self, client: WorkerClient) -> None:
        for pair in [pair for pair in self._problems if client in pair]:
            del self._problems[pair]
            if canary := self._canaries.pop(pair, None):
                canary.cancel()

    def doubt(self, prefill: WorkerClient, decode: WorkerClient, problem: str) -> None:
        """Sets a pair aside until it passes a canary transfer."""
        pair = _Pair(prefill, decode)
        has_left = any(client.lost or client.moved.is_set() for client in pair)
        if pair not in self._canaries and not has_left:
            self._problems[pair] = problem
            self._canaries[pair] = asyncio.create_task(self._try(pair))

    def _add_pair(self, prefill: WorkerClient, decode: WorkerClient) -> None:
        if differences := prefill.info.fingerprint.differences(decode.info.fingerprint):
            self._note(_Pair(prefill, decode), ", ".join(differences))
        else:
            self.doubt(prefill, decode, _UNTRIED)

    async def _try(self, pair: _Pair) -> None:
        while problem := await _canary(*pair):
            self._note(pair, f"a transfer failed: {problem}")
            await asyncio.sleep(_RETRY_SECONDS)
        self._problems[pair] = ""
        del self._canaries[pair]

    def _note(self, pair: _Pair, problem: str) -> None:
        # Workers join in any order, so it is too early to say that those of two models have no partners.
        if self._problems.get(pair) != problem and not pair.serves_two_models:
            log.warning("%s", _describe(pair, problem))
        self._problems[pair] = problem


async def _canary(prefill: WorkerClient, decode: WorkerClient) -> str:
    """What went wrong with a small transfer, or nothing."""
    with Attempt("canary") as attempt:
        attempt.join(decode)
        decode.send(m.Probe(attempt.id, prefill.info.endpoint))
        try:
            return (await attempt.expect(m.Pulled)).error
        except PdspecError as error:
            return str(error)


def _describe(pair: _Pair, problem: str) -> str:
    return f"prefill {pair.prefill.url} and decode {pair.decode.url} are not paired: {problem}"
