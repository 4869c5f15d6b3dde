"""The part of `--dry-run` that says what a worker's ranks would hold, and which layout to use if this one fails."""

import contextlib
import math
from collections.abc import Iterator

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.launch.fit import USEFUL_TOKENS, USUAL_OVERHEAD
from pdspec.runner.plan import Planner, RankPlan

_TP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_WORTH_CHANGING = 0.9  # another layout is named if its fullest rank holds less than this share


class Plan:
    def __init__(self, config: EngineConfig, device_bytes: int | None) -> None:
        """`device_bytes` is the memory of one rank's GPU."""
        self._config = config
        self._device_bytes = device_bytes
        self._planner = Planner(config)
        self._sizes = self._planner.sizes

    def describe(self, prompt_tokens: int) -> Iterator[str]:
        """Lines to print. It refuses a layout that cannot work, after those that can still be said."""
        device = self._config.device
        try:
            ranks = self._planner.ranks(device.tp_size, device.ep_size)
            yield f"With --tp-size {device.tp_size} --ep-size {device.ep_size}, in {self._sizes.precision}:"
            yield from self._describe_ranks(ranks)
            yield self._describe_prompt(ranks, min(prompt_tokens, self._sizes.context_length))
            if self._device_bytes:
                self._require_room(ranks, self._config.memory.max_tokens or 1)
                yield f"  {self._describe_device()}, the KV pool holds {self._tokens(ranks):,} tokens"
        except ConfigError as error:
            raise ConfigError(f"{error}. {self._advice()}") from error

    def _describe_ranks(self, ranks: list[RankPlan]) -> Iterator[str]:
        for rank in dict.fromkeys(ranks):
            numbers = [str(number) for number, other in enumerate(ranks) if other == rank]
            names = f"ranks {', '.join(numbers)} each hold" if len(numbers) > 1 else f"rank {numbers[0]} holds"
            if len(numbers) == len(ranks) > 1:
                names = "each rank holds"
            token_bytes = rank.page_bytes * self._sizes.tables.count / self._sizes.page_size
            yield f"  {names} {_size(rank.weight_bytes)} of weights, and {_size(token_bytes)} of KV for a token"
            if rank.state_pages:
                yield f"    and {_size(rank.state_pages * rank.page_bytes)} of recurrent state for a running request"
        for ep_size, others in self._layouts(len(ranks)):
            if _fullest(others) < _WORTH_CHANGING * _fullest(ranks):
                yield f"  --ep-size {ep_size} is more even: its fullest rank holds {_size(_fullest(others))} of weights"
                break

    def _describe_prompt(self, ranks: list[RankPlan], num_tokens: int) -> str:
        moved = self._planner.prompt_pages(num_tokens) * sum(rank.page_bytes for rank in ranks)
        if state := self._sizes.state:
            moved += 2 * state.state_bytes  # with its snapshot
        return f"  a prompt of {num_tokens:,} tokens moves {_size(moved)} to a decode worker of this layout"

    def _describe_device(self) -> str:
        assert self._device_bytes
        memory = self._config.memory
        flag = (
            f"--max-total-tokens {memory.max_tokens}"
            if memory.max_tokens
            else f"--mem-fraction-static {memory.fraction:g}"
        )
        return f"with {_size(self._device_bytes)} on each GPU and {flag}"

    def _tokens(self, ranks: list[RankPlan]) -> int:
        """All ranks have as many pages as the fullest has room for."""
        assert self._device_bytes
        memory = self._config.memory
        room = self._device_bytes - USUAL_OVERHEAD
        if not memory.max_tokens:
            room = min(room, int(self._device_bytes * memory.fraction))
        pages = min(max((room - rank.weight_bytes) // rank.page_bytes - rank.reserve, 0) for rank in ranks)
        tokens = pages // self._sizes.tables.count * self._sizes.page_size
        return min(tokens, memory.max_tokens or tokens)

    def _require_room(self, ranks: list[RankPlan], least_tokens: int) -> None:
        if self._device_bytes and (tokens := self._tokens(ranks)) < least_tokens:
            weights = _size(_fullest(ranks))
            room = f"room for only {tokens:,} tokens" if tokens else "no room for KV"
            raise ConfigError(f"the model does not fit: {self._describe_device()}, {weights} of weights leave {room}")

    def _advice(self) -> str:
        """The nearest layout that works, and leaves room for a useful context."""
        device = self._config.device
        least_tokens = self._config.memory.max_tokens or min(USEFUL_TOKENS, self._sizes.context_length)
        tp_sizes = sorted({device.tp_size, *_TP_SIZES}, key=lambda size: (abs(math.log(size / device.tp_size)), size))
        for tp_size in tp_sizes:
            for ep_size, ranks in self._layouts(tp_size):
                if not self._device_bytes or self._tokens(ranks) >= least_tokens:
                    return f"This works: --tp-size {tp_size}" + (f" --ep-size {ep_size}" if ep_size > 1 else "")
        return f"No layout of up to {_TP_SIZES[-1]} ranks works"

    def _layouts(self, tp_size: int) -> Iterator[tuple[int, list[RankPlan]]]:
        """Each --ep-size to which the networks can be cut, with its ranks."""
        most = tp_size if self._sizes.target.moe else 1
        for ep_size in range(1, most + 1):
            if tp_size % ep_size == 0:
                with contextlib.suppress(ConfigError):
                    yield ep_size, self._planner.ranks(tp_size, ep_size)


def _fullest(ranks: list[RankPlan]) -> int:
    return max(rank.weight_bytes for rank in ranks)


def _size(count: float) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} bytes"
