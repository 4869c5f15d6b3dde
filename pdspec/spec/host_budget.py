"""What drafting on the host costs: the host's own time, and the overlap that it may take away.

Each has a credit in seconds. Every step adds a small share of its time to both, so that what has
not paid lately is still tried now and then.
"""

import numpy as np
from numpy.typing import NDArray

from pdspec.core.step import Ints

_PROPOSING_SHARE = 0.005
_WAITING_SHARE = 0.005
_MAX_CREDIT = 0.5  # of a step: how much of past gains can be spent on losses
_EXPOSED_COST = 2  # weighing and calibrating the trees take about as long again as the lookup
_HIDDEN_COST = 0.05  # host time that the device hides still takes the GIL from other threads
_LOOK_AHEAD_KEEPS = 0.5  # of the gain, where n-grams are proposed a step early
_LONGEST_IDLE = 4  # steps. A longer wait was an interruption, and says little about the next
_SMOOTHING = 0.25  # the weight of the latest value in a moving mean


class HostBudget:
    def __init__(self, max_requests: int) -> None:
        self.hidden = False  # whether the last step outlasted the host's time, and so hid it
        # By request index: the share of its tokens that it owes to the host's on-time trees.
        self._gains = np.zeros(max_requests)
        self._step_seconds = 0.0
        # How long the device stands still when a step is read before the next is scheduled.
        self._idle_seconds = 0.0
        self._proposing_credit = 0.0
        self._waiting_credit = 0.0

    @property
    def proposes(self) -> bool:
        """Whether to look up n-grams for the next step."""
        return self._proposing_credit >= 0

    def add_request(self, req_index: int) -> None:
        self._gains[req_index] = 0

    def stepped(self, seconds: float, saved: float) -> None:
        """A step of `seconds` is launched, in which the host's trees should save `saved` seconds."""
        self._step_seconds = seconds
        earned = _PROPOSING_SHARE * seconds + saved
        self._proposing_credit = min(self._proposing_credit + earned, _MAX_CREDIT * seconds)
        self._waiting_credit = min(self._waiting_credit + _WAITING_SHARE * seconds, self._idle_seconds)

    def proposed(self, seconds: float) -> None:
        """Charges for the time that a lookup took."""
        cost = min(seconds, self._step_seconds)  # one interrupted call must not stop it for long
        cost *= _HIDDEN_COST if self.hidden else _EXPOSED_COST
        self._proposing_credit -= cost

    def gained(self, req_indices: Ints, shares: NDArray[np.float64]) -> None:
        """`shares` are those of each request's next tokens that are expected of the host's tree."""
        self._gains[req_indices] += _SMOOTHING * (shares - self._gains[req_indices])

    def waits(self, req_indices: Ints, batch_size: int) -> bool:
        """Whether to read the pending step before scheduling the next, for these requests' sake.

        That is worth it only where most of the batch gains more than it loses. A few requests
        never slow the rest.
        """
        if 2 * len(req_indices) <= batch_size:
            return False
        gained_seconds = self._gains[req_indices] * (1 - _LOOK_AHEAD_KEEPS) * self._step_seconds
        if 2 * np.count_nonzero(gained_seconds > self._idle_seconds) > batch_size:
            return True
        if self._waiting_credit < self._idle_seconds:
            return False
        self._waiting_credit = 0.0
        return True

    def waited(self, idle_seconds: float) -> None:
        """The device stood still for this long, because `waits` said so."""
        idle_seconds = min(idle_seconds, _LONGEST_IDLE * self._step_seconds)
        if self._idle_seconds:
            self._idle_seconds += _SMOOTHING * (idle_seconds - self._idle_seconds)
        else:
            self._idle_seconds = idle_seconds
