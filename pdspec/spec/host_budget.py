"""What guesses that are made on the host cost: the host's own time, and the overlap that they may take away.

Each has an account in seconds. Every step pays a small share of its time into it, so that what has not paid lately is
still tried now and then.
"""

import numpy as np
from numpy.typing import NDArray

from pdspec.core.step import Ints

_PROPOSING_SHARE = 0.01
_WAITING_SHARE = 0.005
_MOST_CREDIT = 0.5  # of a step: what past gains can be spent on losses
_HIDDEN_COST = 0.1  # host time that the device hides still takes the GIL from the worker's other threads
_LOOK_AHEAD_KEEPS = 0.5  # of the gain, where guesses are made a step early
_LONGEST_IDLE = 4  # steps. A longer wait was an interruption, and says little about the next
_RATE = 0.25  # at which means follow their latest value


class HostBudget:
    def __init__(self, seats: int) -> None:
        self.hidden = False  # whether the host last had to wait for the device
        self._gains = np.zeros(seats)  # the share of each request's tokens that it owes to guesses made on time
        self._step_seconds = 0.0
        self._idle_seconds = 0.0  # for which the device stands still when a step is read before the next is planned
        self._proposing_credit = 0.0
        self._waiting_credit = 0.0

    @property
    def proposes(self) -> bool:
        return self._proposing_credit >= 0

    def seat(self, seat: int) -> None:
        self._gains[seat] = 0

    def stepped(self, seconds: float, saved: float) -> None:
        """A step of this length is launched, in which the host's guesses should save so much time."""
        self._step_seconds = seconds
        earned = _PROPOSING_SHARE * seconds + saved
        self._proposing_credit = min(self._proposing_credit + earned, _MOST_CREDIT * seconds)
        self._waiting_credit = min(self._waiting_credit + _WAITING_SHARE * seconds, self._idle_seconds)

    def proposed(self, seconds: float) -> None:
        # One interrupted call must not rest the drafter for long.
        cost = min(seconds, self._step_seconds)
        self._proposing_credit -= cost * _HIDDEN_COST if self.hidden else cost

    def gained(self, seats: Ints, shares: NDArray[np.float64]) -> None:
        self._gains[seats] += _RATE * (shares - self._gains[seats])

    def waits(self, seats: Ints, batch: int) -> bool:
        """Whether to read the pending step before planning the next, for the sake of `seats` in a batch of that size.

        That is worth it only where most of the batch gains more than it loses. A few never slow the rest.
        """
        if 2 * len(seats) <= batch:
            return False
        gained_seconds = self._gains[seats] * (1 - _LOOK_AHEAD_KEEPS) * self._step_seconds
        if 2 * np.count_nonzero(gained_seconds > self._idle_seconds) > batch:
            return True
        if self._waiting_credit < self._idle_seconds:
            return False
        self._waiting_credit = 0.0
        return True

    def waited(self, idle_seconds: float) -> None:
        idle_seconds = min(idle_seconds, _LONGEST_IDLE * self._step_seconds)
        if self._idle_seconds:
            self._idle_seconds += _RATE * (idle_seconds - self._idle_seconds)
        else:
            self._idle_seconds = idle_seconds
