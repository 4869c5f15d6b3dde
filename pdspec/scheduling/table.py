"""The state of the seated requests, as arrays by seat, so that a step costs little Python for each request."""

import numpy as np

from pdspec.core.step import Flags, Ints, Plan
from pdspec.scheduling.sequence import Route, Sequence

_COUNTED = slice(1, 5)  # the rows of a plan's table that are summed while it is pending: known to absorbs


class RequestTable:
    """A step may be planned while the last is pending: launched, but not read. The device then knows each request's
    true length and tree, and the table only their bounds.
    """

    def __init__(self, seats: int, most_guesses: int, lead: int) -> None:
        """`lead` is how many slots the draft model's KV runs ahead of the target's."""

        def ints() -> Ints:
            return np.zeros(seats, np.int64)

        self.sequences: dict[int, Sequence] = {}
        self.running = np.zeros(seats, bool)  # false for a reservation, and for one that has gone but is in a step
        self.paused = np.zeros(seats, bool)  # it waits for work on the host, and the others go on
        self._lead = lead

        # What the request asks for.
        self.given_len = ints()  # the tokens that it came with
        self.prompt_len = ints()
        self.min_len = ints()  # below which no stop token is drawn
        self.max_len = ints()
        self.max_guesses = ints()
        self.logprobs = ints()
        self.sampled = ints()  # as opposed to greedy
        self.options = np.zeros(seats, bool)
        self.constrained = np.zeros(seats, bool)
        self.outbound = np.zeros(seats, bool)
        self.seniority = ints()

        # Its progress, by the steps that have been read.
        self.length = ints()
        self.computed = ints()  # how many tokens have their KV
        self.absorbed = ints()  # and their draft KV
        self.page_count = ints()
        self.published = ints()  # how many of its pages were offered to the prefix cache

        # Sums over its pending steps.
        self.pending_steps = ints()
        self._pending = np.zeros((4, seats), np.int64)
        self.pending_known, self.pending_guesses, self.promised, self._pending_absorbs = self._pending
        self.pending_drafts = ints()  # the size of the tree that the last of them grows
        self._unabsorbed = ints()  # their rows since the last one that the draft model reads

        # The guesses that it could have verified next, in falling order of chance.
        self.offer_sizes = ints()
        self.offers = np.zeros((seats, most_guesses), np.float32)

    def seat(self, sequence: Sequence, computed: int, absorbed: int) -> None:
        seat = sequence.seat
        request = sequence.request
        sampling = request.sampling
        outbound = sequence.route is Route.OUTBOUND
        self.sequences[seat] = sequence
        self.running[seat] = sequence.route is not Route.INBOUND
        self.paused[seat] = False

        self.given_len[seat] = len(request.tokens)
        self.prompt_len[seat] = request.prompt_len
        self.min_len[seat] = request.prompt_len + sampling.min_new_tokens
        self.max_len[seat] = request.max_len
        self.max_guesses[seat] = 0 if outbound else sampling.max_guesses
        self.logprobs[seat] = sampling.logprobs
        self.sampled[seat] = sampling.temperature > 0
        self.options[seat] = bool(sampling.penalised or sampling.grammar or sampling.logprobs >= 0)
        self.constrained[seat] = bool(sampling.grammar)
        self.outbound[seat] = outbound
        self.seniority[seat] = sequence.seniority or 0

        self.length[seat] = len(sequence.tokens)
        self.computed[seat] = computed
        self.absorbed[seat] = absorbed
        self.page_count[seat] = len(sequence.pages)
        self.published[seat] = sequence.hits
        self.offer_sizes[seat] = 0

    def unseat(self, seat: int) -> None:
        del self.sequences[seat]
        self.page_count[seat] = 0

    def launch(self, plan: Plan) -> None:
        work = plan.work
        seats = work.seats
        self.pending_steps[seats] += 1
        for sums, counts in zip(self._pending, plan.table[_COUNTED], strict=True):
            sums[seats] += counts
        self.pending_drafts[seats] = work.drafts
        if self._lead:
            self._unabsorbed[seats] = np.where(work.absorbs, 0, self._unabsorbed[seats] + work.known + work.guesses)

    def land(self, plan: Plan) -> None:
        seats = plan.work.seats
        self.pending_steps[seats] -= 1
        for sums, counts in zip(self._pending, plan.table[_COUNTED], strict=True):
            sums[seats] -= counts

    def shorten(self, plan: Plan, entry: int, nodes: int) -> None:
        """A request verifies only `nodes` of its tree in the latest step, its only pending one. With 0 it sits out."""
        work = plan.work
        seat = work.seats[entry]
        work.guesses[entry] = max(nodes - 1, 0)
        if not nodes:
            plan.table[_COUNTED, entry] = 0
            work.drafts[entry] = 0
            self.pending_drafts[seat] = 0
        self._pending[:, seat] = plan.table[_COUNTED, entry]

    def active(self) -> tuple[Ints, Ints]:
        """The seats that have a step to take: those that decode, and those that have prompt rows left."""
        least = self.length + self.promised
        leaving = (self.promised > 0) & (self.outbound | (least >= self.max_len))
        ready = self.running & ~(self.paused | leaving)
        decodes = (least - self.computed - self.pending_known == 1) & (least > self.prompt_len)
        return (ready & decodes).nonzero()[0], (ready & ~decodes).nonzero()[0]

    def uncomputed(self, seat: int) -> int:
        """The known rows that no step has been given yet."""
        return int(self.length[seat] + self.promised[seat] - self.computed[seat] - self.pending_known[seat])

    def longest(self, seats: Ints) -> Ints:
        """The most tokens that each can have once its pending steps are read."""
        return (self.length + self.promised + self.pending_guesses)[seats]

    def room(self, seats: Ints) -> Ints:
        """At most how many more tokens each may generate after its pending steps."""
        return (self.max_len - self.length - self.promised)[seats]

    def settled(self, seats: Ints) -> Flags:
        """Whether the host knows each one's last token and tree."""
        settled: Flags = (self.pending_known + self._pending_absorbs)[seats] == 0
        return settled

    def lag(self, seats: Ints) -> Ints:
        """At most how many tokens the draft model will be behind, once the pending steps have run."""
        if not self._lead:  # such a model reads the target's features, which last only for their step
            return np.zeros(len(seats), np.int64)
        behind = self.computed + self._lead - self.absorbed + self.pending_known + self.pending_guesses
        return np.where(self._pending_absorbs, self._unabsorbed, behind)[seats]
