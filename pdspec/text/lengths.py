"""Finds that a text has too many tokens, at a small part of the cost of tokenising it."""

import string
from collections.abc import Callable, Collection, Iterator

import numpy as np

_PIECE_CHARACTERS = 16 << 10
# A cut can fall inside a token, even a long special one, whose halves then take several tokens each.
_TOKENS_PER_CUT = 16
_LATER_BYTES = slice(0x80, 0xC0)
_EMOJI_BYTE = 0xF0


class LengthCheck:
    """Both of its counts fall short of the true one, so it never finds too long a text that fits."""

    def __init__(self, vocabulary: Collection[str], encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        by_length = sorted(vocabulary, key=len)
        longest_with = {character: len(token) for token in by_length for character in token}
        longest = len(by_length[-1])
        # The least share of a token that a character takes, by its first byte in UTF-8.
        self._shares = np.full(256, 1 / longest)
        self._shares[_LATER_BYTES] = 0
        # Letters and digits are spelt as themselves in every kind of vocabulary.
        for character in string.ascii_letters + string.digits:
            self._shares[ord(character)] = 1 / longest_with.get(character, longest)
        # An emoji is spelt as itself, or else by its bytes.
        emoji = [size for character, size in longest_with.items() if character > "\uffff" or character == "\xf0"]
        self._shares[_EMOJI_BYTE] = 1 / max(emoji, default=longest)

    def exceeds(self, text: str, limit: int) -> bool:
        """False also for a text that is only a little over."""
        return self._has_too_many_characters(text, limit) or self._has_too_many_tokens(text, limit)

    def _has_too_many_characters(self, text: str, limit: int) -> bool:
        total = 0.0
        for piece in _pieces(text):
            codes = np.frombuffer(piece.encode(), np.uint8)
            total += self._shares.take(codes).sum()
            if int(total) > limit:
                return True
        return False

    def _has_too_many_tokens(self, text: str, limit: int) -> bool:
        total = 0
        previous = ""
        count = 0
        for piece in _pieces(text):
            # A run of one character, such as spaces, has the fewest tokens for the work that it takes.
            if piece != previous:
                count = len(self._encode(piece))
                previous = piece
            total += count - _TOKENS_PER_CUT
            if total > limit:
                return True
        return False


def _pieces(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PIECE_CHARACTERS):
        yield text[start : start + _PIECE_CHARACTERS]
