"""Prefill and decode workers on benchmarks/simulator.py's device, in virtual time.

Real: the role policy, the workers' measure of their work, and the sharing of a chunk among prompts.
Modelled, after the balancer and the scheduler: placement by least load, reservations, admission and pre-emption.
A worker that moves keeps its requests. There is no prefix cache and no speculation, and a KV transfer takes no time.
"""

import dataclasses
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.simulator import CHUNK_SIZE, target_milliseconds
from pdspec.balancer.role_loads import Reading
from pdspec.balancer.role_policy import Pace, RolePolicy
from pdspec.core.messages import Endpoint
from pdspec.core.worker import DECODE, MOVED, PREFILL, SERVING, Fingerprint, WorkerInfo, WorkerStats
from pdspec.engine.work import DecodeWork, PromptWork
from pdspec.scheduling.chunks import ChunkPolicy

POOL_TOKENS = 400_000  # 0.85 of 80 GB, less 16 GB of weights, at 128 KB a token
MAX_RUNNING = 256
_HEADROOM_TOKENS = 256
_REJOIN_SECONDS = 0.5  # for a moved worker's new session and the first transfers
_FINGERPRINT = Fingerprint(1, "bfloat16", "", "", "", 1, "", "NONE", "", "nixl")


@dataclass(eq=False, slots=True)
class Request:
    arrived: float
    prompt: int
    answer: int
    generated: int = 0  # as of its last placement
    left: int = 0  # of the tokens that prefill computes
    decode: "Worker | None" = None
    first_token_at: float | None = None
    ended_at: float = 0.0

    @property
    def length(self) -> int:
        return self.prompt + self.generated


class Worker:
    def __init__(self, fleet: "Fleet", name: str, role: str) -> None:
        self.info = WorkerInfo(role, role, _FINGERPRINT, Endpoint("", "", name, b""), "", "", "", 0, 8192, POOL_TOKENS)
        self.info = dataclasses.replace(self.info, max_running_requests=MAX_RUNNING)
        self.name = name
        self.state = SERVING
        self.load = 0  # as the balancer counts it, for the present role
        self._counted: set[Request] = set()  # the requests in `load`
        self._fleet = fleet
        self._to_prefill: deque[Request] = deque()
        self._to_reserve: deque[Request] = deque()
        self._prompts: list[Request] = []
        self._reserved: dict[Request, None] = {}
        self._streams: dict[Request, int] = {}  # with the step after which each began
        self._endings: list[tuple[int, int, Request]] = []  # a heap, by step
        self._revoked: set[Request] = set()
        self._counted_streams = 0
        self._held = 0  # tokens of KV
        self._context = 0  # of the streams
        self._steps = 0
        self._is_stepping = False
        self._chunks = ChunkPolicy(CHUNK_SIZE)
        self._prompt_work = PromptWork()
        self._decode_work = DecodeWork()
        self._prompt_tokens = 0
        self._step_seconds = 0.0
        self._work_seconds = 0.0
        self._stream_seconds = 0.0

    def stats(self) -> WorkerStats:
        return WorkerStats(
            free_pages=POOL_TOKENS - self._held,
            cached_pages=0,
            held_pages=self._held,
            running_requests=len(self._prompts) + len(self._reserved) + len(self._streams),
            queued_requests=len(self._to_prefill) + len(self._to_reserve),
            queued_tokens=sum(each.left for each in self._prompts) + sum(each.length for each in self._to_prefill),
            prompt_tokens=self._prompt_tokens,
            step_seconds=self._step_seconds,
            work_seconds=self._work_seconds,
            stream_seconds=self._stream_seconds,
            role=self.info.role,
        )

    def prefill(self, request: Request) -> None:
        self._count(request)
        self._to_prefill.append(request)
        self._wake()

    def reserve(self, request: Request) -> None:
        self._count(request)
        self._to_reserve.append(request)
        self._wake()

    def receive(self, request: Request) -> None:
        """Prefill has computed the prompt, and one more token."""
        if request in self._revoked:
            self._revoked.remove(request)
            self._fleet.place(request)
            return
        del self._reserved[request]
        self._context += request.length
        self._streams[request] = self._steps
        self._counted_streams += request in self._counted
        last_step = self._steps + request.answer - request.generated - 1
        heapq.heappush(self._endings, (last_step, self._fleet.next_id(), request))
        self._wake()

    def move(self, role: str) -> None:
        def rejoin() -> None:
            self.state = SERVING

        self.info = dataclasses.replace(self.info, role=role)
        self.state = MOVED
        self.load = self._counted_streams = 0
        self._counted.clear()
        self._fleet.after(_REJOIN_SECONDS, rejoin)

    def _count(self, request: Request) -> None:
        self._counted.add(request)
        self.load += request.length

    def _uncount(self, request: Request, tokens: int) -> None:
        if request in self._counted:
            self._counted.remove(request)
            self.load -= tokens

    def _end_stream(self, request: Request) -> int:
        """Gives the tokens that it decoded here."""
        decoded = self._steps - self._streams.pop(request)
        tokens = request.length + decoded
        self._context -= tokens
        self._held -= tokens
        self._counted_streams -= request in self._counted
        self._uncount(request, tokens)
        return decoded

    def _make_room(self) -> None:
        """Reservations give way first, and then the youngest stream. Each is computed again."""
        while self._held + len(self._streams) > POOL_TOKENS:
            if self._reserved:
                request, _ = self._reserved.popitem()
                self._held -= request.length
                self._uncount(request, request.length)
                self._revoked.add(request)
                continue
            request = next(reversed(self._streams))
            request.generated += self._end_stream(request)
            self._endings = sorted(ending for ending in self._endings if ending[2] is not request)
            self._fleet.place(request)

    def _admit(self) -> None:
        while self._to_reserve and len(self._reserved) + len(self._streams) < MAX_RUNNING:
            request = self._to_reserve[0]
            if self._held + request.length + _HEADROOM_TOKENS * len(self._streams) > POOL_TOKENS:
                break
            self._reserved[self._to_reserve.popleft()] = None
            self._held += request.length
            if request in self._counted:
                self._fleet.least_loaded(PREFILL).prefill(request)
            else:  # it was placed before a move, and so has no partner
                self._to_prefill.append(request)
        while self._to_prefill:
            request = self._to_prefill[0]
            if not self._chunks.has_room([each.left for each in self._prompts], request.length):
                break
            request.left = request.length
            self._prompts.append(self._to_prefill.popleft())

    def _wake(self) -> None:
        if self._is_stepping:
            return
        self._is_stepping = True
        self._make_room()
        self._admit()
        shares = self._chunks.share([request.left for request in self._prompts])
        batch = len(self._streams)
        if not batch and not shares:
            self._is_stepping = False
            return
        requests, num_tokens, context = batch, batch, self._context
        for request, share in zip(self._prompts, shares, strict=True):
            requests += bool(share)
            num_tokens += share
            context += request.length - request.left if share else 0
            request.left -= share
        seconds = target_milliseconds(requests, num_tokens, context) / 1000
        self._steps += 1
        self._context += batch
        self._held += batch
        self.load += self._counted_streams
        self._fleet.after(seconds, lambda: self._end_step(seconds, batch, num_tokens))

    def _end_step(self, seconds: float, batch: int, num_tokens: int) -> None:
        now = self._fleet.now
        self._step_seconds += seconds
        self._stream_seconds += seconds * batch
        if num_tokens > batch:
            self._work_seconds += self._prompt_work.of_step(num_tokens, seconds)
        else:
            self._work_seconds += self._decode_work.of_step(seconds)
        while self._endings and self._endings[0][0] <= self._steps:
            request = heapq.heappop(self._endings)[2]
            self._end_stream(request)
            request.ended_at = now
        for request in [each for each in self._prompts if not each.left]:
            self._prompts.remove(request)
            self._prompt_tokens += request.length
            self._uncount(request, request.length)
            request.first_token_at = request.first_token_at or now
            request.decode.receive(request)
        self._is_stepping = False
        self._wake()


class Fleet:
    def __init__(self, prefill: int, decode: int, auto_balance: bool) -> None:
        roles = [PREFILL] * prefill + [DECODE] * decode
        self.workers = [Worker(self, f"worker-{index}", role) for index, role in enumerate(roles)]
        self.now = 0.0
        self.moves: list[tuple[float, str, str]] = []  # when each began, the new role, and the reason
        self.next_id = itertools.count().__next__
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._policy = RolePolicy(Pace()) if auto_balance else None

    def run(self, requests: Iterable[Request], patience: float) -> None:
        """Until `patience` seconds after the last has arrived. No client gives up before that."""
        next_reading = 0.0
        for request in requests:
            while self._policy and next_reading <= request.arrived:
                self._advance(next_reading)
                self._balance(self._policy)
                next_reading += Pace().reading
            self._advance(request.arrived)
            self.place(request)
        self._advance(self.now + patience)

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, self.next_id(), action))

    def least_loaded(self, role: str) -> Worker:
        return min(self._serving(role), key=lambda worker: worker.load)

    def place(self, request: Request) -> None:
        request.decode = self.least_loaded(DECODE)
        request.decode.reserve(request)

    def _serving(self, role: str) -> list[Worker]:
        return [worker for worker in self.workers if worker.info.role == role and worker.state == SERVING]

    def _advance(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = until

    def _balance(self, policy: RolePolicy) -> None:
        partners = {
            role: frozenset(worker.name for worker in self._serving(other))
            for role, other in ((PREFILL, DECODE), (DECODE, PREFILL))
        }
        readings = [
            Reading(worker.name, self.now, worker.info, worker.state, worker.stats(), partners[worker.info.role])
            for worker in self.workers
        ]
        if decision := policy.decide(self.now, readings):
            for worker in self.workers:
                if worker.name in decision.urls:
                    worker.move(decision.role)
                    self.moves.append((self.now, decision.role, decision.reason))
