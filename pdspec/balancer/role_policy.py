"""Decides which workers should change role. It has no clock and no connection; auto_balance.py acts on it.

All that it uses comes from the workers, and so covers every balancer's requests. Two balancers thus agree.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdspec.balancer.role_loads import Load, Reading, load_between, total
from pdspec.core.worker import DECODE, MOVED, PREFILL, SERVING

_OTHER = {PREFILL: DECODE, DECODE: PREFILL}
_SHORT = 0.7  # a role whose workers are less loaded than this needs no help
_OVERLOADED = 0.85  # with a queue
_SETTLED_MARGIN = 0.06
_SETTLING_CALMS = 3
_LEAST_SIZE = 0.5  # of the median worker's in the new role
_QUICK_HOLDS = 4  # a move that is undone within so many holds doubles the next hold
_LONGEST_HOLDS = 32


@dataclass(frozen=True, slots=True)
class Pace:
    """In seconds."""

    reading: float = 1.0  # between readings
    urgent: float = 4.0  # for which a role must have been overloaded, or empty
    calm: float = 30.0  # for which it must have been short, if a move gains less
    hold: float = 30.0  # after a change of role, before one the other way
    launch: float = 300.0  # for which a role that has never had a worker may be empty, as they may be loading


class Decision(NamedTuple):
    urls: tuple[str, ...]
    role: str  # the one that they take
    reason: str


class _Rule(NamedTuple):
    """The briefer the evidence and the smaller the need, the more a move must gain, so that noise makes none."""

    seconds: float
    least_load: float  # of each worker in the short role
    least_queue: int  # likewise
    gain: float  # the role that gives must end up with at most this share of the short one's load


class _Interval(NamedTuple):
    began: float
    loads: dict[str, Load]  # by role


class RolePolicy:
    """For one set of workers that have the same fingerprint, and so can pair."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._latest: dict[str, Reading] = {}  # by boot id
        self._roles: dict[str, tuple[str, float]] = {}  # by boot id, with when it was seen. It outlasts a rejoin
        self._intervals: deque[_Interval] = deque()
        self._read_at: float | None = None
        self._complete_at: float | None = None  # when both roles last had a worker, or else the first reading
        self.was_complete = False  # whether both roles have ever had a worker
        self._last_role = ""  # that a worker took, at `_changed_at`
        self._changed_at = -math.inf
        self._settled_at = math.inf
        self._hold = pace.hold

    def decide(self, now: float, readings: Sequence[Reading]) -> Decision | None:
        """Call it with each new set of readings."""
        self._observe(now, readings)
        serving = {role: _serving(readings, role) for role in _OTHER}
        is_rejoining = any(reading.state == MOVED for reading in readings)
        is_complete = all(serving.values())
        self.was_complete |= is_complete
        if is_complete or is_rejoining or self._complete_at is None:
            self._complete_at = now
        if is_rejoining:
            self._intervals.clear()
            return None
        if not is_complete:
            patience = self._pace.urgent if self.was_complete else self._pace.launch
            return _refill(serving) if now - self._complete_at >= patience else None

        paired = {role: [reading for reading in serving[role] if reading.partners] for role in _OTHER}
        if not all(paired.values()):
            return None
        for role in _OTHER:
            is_held = role != self._last_role and now - self._changed_at < self._hold
            if not is_held and (decision := self._relieve(role, now, paired)):
                return decision
        return None

    def _observe(self, now: float, readings: Sequence[Reading]) -> None:
        loads: dict[str, list[Load]] = {PREFILL: [], DECODE: []}
        changed_to = ""
        for reading in readings:
            boot_id = reading.info.endpoint.boot_id
            role = reading.info.role
            earlier = self._latest.get(boot_id)
            if self._roles.get(boot_id, (role,))[0] != role:
                changed_to = role
            elif earlier and earlier.time < reading.time:
                loads[role].append(load_between(earlier, reading))
            self._roles[boot_id] = role, now
        self._latest = {reading.info.endpoint.boot_id: reading for reading in readings}
        self._roles = {key: seen for key, seen in self._roles.items() if now - seen[1] < self._pace.launch}

        if changed_to or self._read_at is None:
            self._settled_at = now + _SETTLING_CALMS * self._pace.calm
        if changed_to:
            self._note_change(now, changed_to)
        elif self._read_at is not None:
            self._intervals.append(_Interval(self._read_at, {role: total(loads[role]) for role in loads}))
        self._read_at = now
        while len(self._intervals) > 1 and now - self._intervals[1].began >= self._pace.calm:
            self._intervals.popleft()

    def _note_change(self, now: float, role: str) -> None:
        """Whoever made it: this balancer, another, or an operator."""
        if self._last_role not in ("", role):
            was_quick = now - self._changed_at < _QUICK_HOLDS * self._hold
            self._hold = min(2 * self._hold, _LONGEST_HOLDS * self._pace.hold) if was_quick else self._pace.hold
        self._last_role = role
        self._changed_at = now
        self._intervals.clear()

    def _relieve(self, role: str, now: float, paired: dict[str, list[Reading]]) -> Decision | None:
        other = _OTHER[role]
        takers = len(paired[role])
        givers = len(paired[other])
        for rule in self._rules(role, now):
            # Each half of the time must call for the move, so that one burst does not.
            halves = self._halves(now, rule.seconds)
            if not halves or any(half[role].queued < rule.least_queue * takers for half in halves):
                continue
            before, count = (_workers_due(half[role], takers, half[other], givers, rule) for half in halves)
            if before and (urls := _choose(count, paired[other], paired[role])):
                recent = halves[-1]
                short = _describe(role, recent[role], takers)
                spare = _describe(other, recent[other], givers)
                return Decision(urls, role, f"{role.capitalize()} is short: {short}, and {spare}.")
        return None

    def _rules(self, role: str, now: float) -> list[_Rule]:
        pace = self._pace
        surge = _Rule(pace.urgent, _OVERLOADED, 1, gain=0.6)
        if role == self._last_role and now - self._changed_at < pace.calm:  # the last move was not enough
            surge = _Rule(pace.urgent / 2, _OVERLOADED, 1, gain=0.85)
        # A load on a threshold would cross it by noise sooner or later. So it does that early, or never.
        margin = _SETTLED_MARGIN if now >= self._settled_at else 0.0
        overloaded = _Rule(pace.calm, _OVERLOADED + margin, 1, gain=0.92 - margin)
        return [surge, overloaded, _Rule(pace.calm, _SHORT + margin, 0, gain=0.8 - margin)]

    def _halves(self, now: float, seconds: float) -> list[dict[str, Load]]:
        """The mean loads in each half of the last `seconds`, or nothing if they have not all been observed."""
        intervals = list(self._intervals)
        starts = [index for index, each in enumerate(intervals[:-1]) if now - each.began >= seconds]
        if not starts:
            return []
        intervals = intervals[starts[-1] :]
        middle = len(intervals) // 2
        return [_mean(intervals[:middle]), _mean(intervals[middle:])]


def _mean(intervals: Sequence[_Interval]) -> dict[str, Load]:
    sums = {role: total([each.loads[role] for each in intervals]) for role in _OTHER}
    return {role: Load(*(value / len(intervals) for value in load)) for role, load in sums.items()}


def _serving(readings: Sequence[Reading], role: str) -> list[Reading]:
    return [reading for reading in readings if reading.info.role == role and reading.state == SERVING]


def _workers_due(short: Load, takers: int, spare: Load, givers: int, rule: _Rule) -> int:
    """Under overload, each role sees only what the other lets through, so the ratio of their work still holds.

    But it lags, so at most half of the givers go at once.
    """
    if short.demand < rule.least_load * takers:
        return 0
    spare_work = max(spare.demand, spare.work)  # it must still clear any queue that it has
    count = 0
    while count < givers // 2:
        each = short.demand / (takers + count)
        if each < _SHORT or spare_work / (givers - count - 1) > rule.gain * each:
            break
        count += 1
    return count


def _refill(serving: dict[str, list[Reading]]) -> Decision | None:
    role = PREFILL if serving[DECODE] else DECODE
    urls = _choose(1, serving[_OTHER[role]], [])
    return Decision(urls, role, f"No {role} worker is serving.") if urls else None


def _choose(count: int, givers: Sequence[Reading], takers: Sequence[Reading]) -> tuple[str, ...]:
    """Up to `count` of the givers. Those that were launched in the other role go first, and then the least busy."""

    def order(reading: Reading) -> tuple[bool, int, str]:
        stats = reading.stats
        return reading.info.role == reading.info.launch_role, stats.running_requests, reading.url

    staying = list(givers)
    chosen: list[str] = []
    for reading in sorted(givers, key=order):
        others = [other for other in staying if other is not reading]
        if len(chosen) < count and reading.can_move and _is_spare(reading, others) and _suits(reading, takers):
            chosen.append(reading.url)
            staying = others
    return tuple(chosen)


def _is_spare(reading: Reading, others: Sequence[Reading]) -> bool:
    """Whether the others of its role can take every request that it can, with every partner that it has."""
    partners = frozenset[str]().union(*(other.partners for other in others))
    if reading.info.role == DECODE:  # these give the names that clients ask for
        others = [other for other in others if other.info.model_name == reading.info.model_name]
    return partners >= reading.partners and any(other.max_len >= reading.max_len for other in others)


def _suits(reading: Reading, takers: Sequence[Reading]) -> bool:
    """Whether its flags and its memory make it of use beside those that have the other role."""
    info = reading.info
    if not takers or info.role != info.launch_role:
        return True
    sizes = [(reading.max_len, [each.max_len for each in takers])]
    if info.role == PREFILL:
        if all(each.info.model_name != info.model_name for each in takers):
            return False
        sizes.append((info.pool_tokens, [each.info.pool_tokens for each in takers]))
        sizes.append((info.max_running_requests, [each.info.max_running_requests for each in takers]))
    return all(own >= _LEAST_SIZE * statistics.median(theirs) for own, theirs in sizes)


def _describe(role: str, load: Load, workers: int) -> str:
    subject = f"1 {role} worker is" if workers == 1 else f"{workers} {role} workers are"
    kv_use = f" and {load.kv_use / workers:.0%} of KV in use" if role == DECODE else ""
    return f"{subject} {load.demand / workers:.0%} loaded with {load.queued:.0f} queued{kv_use}"
