"""How prompts share --chunked-prefill-size, so that a short one starts soon and a long one ends."""

from collections.abc import Sequence

_OLDEST_SHARE = 4  # the oldest prompt is sure of this part of a step
_PASSING_RATIO = 2  # a new prompt passes only those that have this many times as much left


class ChunkPolicy:
    """Prompts are given by the tokens that they have left, the oldest first."""

    def __init__(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self._assured = max(chunk_size // _OLDEST_SHARE, 1)
        self._was_short = False

    def has_room(self, left: Sequence[int], newcomer: int) -> bool:
        """Whether a new prompt would get tokens in this step.

        If not, it is better off waiting: it holds no pages, and may yet find the others' in the
        prefix cache.
        """
        passes = [each > _PASSING_RATIO * newcomer for each in left]
        ahead = sum(each for each, passed in zip(left, passes, strict=True) if not passed)
        if left and passes[0]:
            ahead += min(left[0], self._assured)
        return ahead < self._chunk_size

    def share(self, left: Sequence[int]) -> list[int]:
        """Each prompt's tokens in the next step. After the oldest's share, the shortest go first."""
        if not left:
            return []
        shares = [0] * len(left)
        shares[0] = min(left[0], self._assured)
        spare = self._chunk_size - shares[0]
        for index in sorted(range(len(left)), key=left.__getitem__):
            more = min(left[index] - shares[index], spare)
            shares[index] += more
            spare -= more

        # A first token comes at its step's end, so a step that ends a few short prompts leaves out
        # the long ones. Two such steps never follow each other.
        ending = [share if share == each else 0 for share, each in zip(shares, left, strict=True)]
        passed = ending[0] == 0 and 0 < sum(ending) <= self._assured
        self._was_short = passed and not self._was_short
        if self._was_short:
            return ending
        return shares
