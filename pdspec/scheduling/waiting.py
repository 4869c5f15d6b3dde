"""The requests that wait for admission, and the order in which they are tried."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from pdspec.scheduling.sequence import Sequence

_TRIED_IN_A_STEP = 64


class WaitingQueue:
    """Clients take turns, and each one's requests keep their order.

    Before all of those come the requests that were pre-empted, and one that others are passing.
    """

    def __init__(self) -> None:
        self._front: OrderedDict[Sequence, None] = OrderedDict()
        # The client that is next to be served comes first.
        self._clients: OrderedDict[str, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._front or sequence in self._clients.get(sequence.request.client, ())

    def add(self, sequence: Sequence) -> None:
        self._count += 1
        if sequence.has_output:  # it has failed over, and its client is in the middle of a stream
            self._front[sequence] = None
        else:
            self._clients.setdefault(sequence.request.client, OrderedDict())[sequence] = None

    def put_first(self, sequence: Sequence) -> None:
        if sequence in self:
            self.take(sequence)
        self._count += 1
        self._front[sequence] = None
        self._front.move_to_end(sequence, last=False)

    def take(self, sequence: Sequence) -> None:
        """Removes a request whose turn has come. Its client goes to the back."""
        client = sequence.request.client
        had_turn = sequence in self._front
        self.remove(sequence)
        if not had_turn and client in self._clients:
            self._clients.move_to_end(client)

    def remove(self, sequence: Sequence) -> None:
        self._count -= 1
        if sequence in self._front:
            del self._front[sequence]
            return
        own = self._clients[sequence.request.client]
        del own[sequence]
        if not own:
            del self._clients[sequence.request.client]

    def candidates(self) -> list[Sequence]:
        """The first in line, and the few after it that may pass it."""
        return list(islice(chain(self._front, self._in_turns()), _TRIED_IN_A_STEP))

    def displaced_by(self, client: str) -> Sequence | None:
        """The largest client's newest request, if it should leave a full queue for `client`."""
        largest = max(self._clients.values(), key=len, default=None)
        if largest and len(largest) > len(self._clients.get(client, ())) + 1:
            return next(reversed(largest))
        return None

    def _in_turns(self) -> Iterator[Sequence]:
        for turn in zip_longest(*islice(self._clients.values(), _TRIED_IN_A_STEP)):
            yield from filter(None, turn)
