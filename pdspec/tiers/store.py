"""What a cache tier keeps its entries in."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Store(Protocol):
    """Bytes by name, within a bound. Those that were used longest ago make room.

    Any call may raise OSError or never return, and several threads call at once. A store need not
    be trusted to give back what it was given.
    """

    name: str  # of its tier
    capacity: int  # in bytes
    is_durable: bool  # whether its entries outlive the process, and so carry a checksum

    def open(self) -> str:
        """Returns an id that is equal for all that share this store, or "" if none can.

        Raises ConfigError if it can never work.
        """

    def has(self, name: str) -> bool: ...

    def touch(self, name: str) -> bool:
        """Counts an entry as just used, and says whether there is one."""

    def get(self, name: str, size: int) -> Bytes | None:
        """None if there is no such entry. One that is not `size` long may be cut short, but not to `size`."""

    def put(self, entries: Mapping[str, Bytes]) -> None:
        """Nobody may see a part of one. The store may keep the arrays."""

    def delete(self, names: Sequence[str]) -> None: ...

    def clear(self) -> None: ...

    def used_bytes(self) -> int: ...
