"""How much of a device's time its load really needs.

A worker with one stream is as busy as one with a hundred, since each step reads all the weights. That fixed cost is
shared by more tokens as the load grows, so it must not count as load.
"""

import math

_BLOCK_STEPS = 16  # are averaged, since with overlap one step's time may be counted in its neighbour's


class DecodeWork:
    """The fixed cost of a decode step is the least that such steps have taken."""

    def __init__(self) -> None:
        self._fixed_seconds = math.inf
        self._block_seconds = 0.0
        self._block_steps = 0

    def of_step(self, seconds: float) -> float:
        """Gives a block's work with its last step."""
        self._block_seconds += seconds
        self._block_steps += 1
        if self._block_steps < _BLOCK_STEPS:
            return 0.0
        mean = self._block_seconds / _BLOCK_STEPS
        self._block_seconds = 0.0
        self._block_steps = 0
        self._fixed_seconds = min(self._fixed_seconds, mean)
        return (mean - self._fixed_seconds) * _BLOCK_STEPS


class PromptWork:
    """The fixed cost of a prompt step is where a line through (tokens, seconds) starts.

    A step is charged for it by how full it is, so a worker that runs only full chunks is fully loaded.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._most_tokens = 1
        self._mean_tokens = 0.0
        self._mean_seconds = 0.0
        self._variance = 0.0  # this and the next are sums, as in Welford's method
        self._covariance = 0.0

    def of_step(self, num_tokens: int, seconds: float) -> float:
        self._steps += 1
        self._most_tokens = max(self._most_tokens, num_tokens)
        deviation = num_tokens - self._mean_tokens
        self._mean_tokens += deviation / self._steps
        self._mean_seconds += (seconds - self._mean_seconds) / self._steps
        self._variance += deviation * (num_tokens - self._mean_tokens)
        self._covariance += deviation * (seconds - self._mean_seconds)
        if not self._variance:
            return seconds
        slope = max(self._covariance / self._variance, 0.0)
        fixed_seconds = min(max(self._mean_seconds - slope * self._mean_tokens, 0.0), seconds)
        return seconds - fixed_seconds * (1 - num_tokens / self._most_tokens)
