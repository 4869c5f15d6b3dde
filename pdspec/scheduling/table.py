"""The admitted requests' state, in arrays by request index, so that a step costs little Python."""

import numpy as np

from pdspec.core.step import Flags, Ints, SchedulerOutput
from pdspec.scheduling.sequence import Route, Sequence

# The fields of Entries that are summed while a step is pending: num_scheduled_tokens to draft_extends.
_COUNTED = slice(1, 5)


class RequestTable:
    """A step may be scheduled while the last is pending: launched, but not read.

    The device then knows each request's true length and tree, and the table only their bounds.
    """

    def __init__(self, max_requests: int, max_draft_tokens: int, draft_slots_ahead: int) -> None:
        def ints() -> Ints:
            return np.zeros(max_requests, np.int64)

        def flags() -> Flags:
            return np.zeros(max_requests, bool)

        self.sequences: dict[int, Sequence] = {}
        self.running = flags()  # whether its status is RUNNING
        self.paused = flags()  # it waits for the host, and the others go on
        self.awaits_images = flags()  # its prompt waits for the tower
        self._draft_slots_ahead = draft_slots_ahead

        # What the request asks for.
        self.given_len = ints()  # the tokens that it came with
        self.prompt_len = ints()
        self.min_len = ints()  # below which no stop token is sampled
        self.max_len = ints()
        self.max_draft_tokens = ints()
        self.logprobs = ints()
        self.sampled = ints()  # as opposed to greedy
        self.options = flags()
        self.constrained = flags()
        self.outbound = flags()
        self.seniority = ints()

        # Its progress, by the steps that have been read.
        self.length = ints()
        self.computed = ints()  # how many tokens have their KV
        self.draft_computed = ints()  # and their draft KV
        self.page_count = ints()  # how far each of its page tables reaches
        self.published = ints()  # how many of its pages were offered to the prefix cache
        self.finite = flags()  # false once its logits have not been, after which it offers nothing more

        # Sums over its pending steps.
        self.pending_steps = ints()
        self._pending = np.zeros((4, max_requests), np.int64)
        self.pending_scheduled: Ints = self._pending[0]
        self.pending_draft_tokens: Ints = self._pending[1]
        self.pending_samples: Ints = self._pending[2]  # each adds at least one token
        self._pending_extends: Ints = self._pending[3]
        self.pending_tree_size = ints()  # the size of the tree that the last of them grows
        self._since_draft_extend = ints()  # their tokens since the last draft extend

        # The acceptance probabilities of the draft tokens that it could verify next, highest first.
        self.tree_sizes = ints()
        self.accept_probs = np.zeros((max_requests, max_draft_tokens), np.float32)

    def add_request(self, sequence: Sequence, computed: int, draft_computed: int) -> None:
        req_index = sequence.req_index
        request = sequence.request
        sampling = request.sampling
        outbound = sequence.route is Route.OUTBOUND
        self.sequences[req_index] = sequence
        self.running[req_index] = sequence.route is not Route.INBOUND
        self.paused[req_index] = False

        self.given_len[req_index] = len(request.tokens)
        self.prompt_len[req_index] = request.prompt_len
        self.min_len[req_index] = request.prompt_len + sampling.min_new_tokens
        self.max_len[req_index] = request.max_len
        self.max_draft_tokens[req_index] = 0 if outbound else sampling.max_draft_tokens
        self.logprobs[req_index] = sampling.logprobs
        self.sampled[req_index] = sampling.temperature > 0
        self.options[req_index] = bool(sampling.penalised or sampling.grammar or sampling.logprobs >= 0)
        self.constrained[req_index] = bool(sampling.grammar)
        self.outbound[req_index] = outbound
        self.seniority[req_index] = sequence.seniority or 0

        self.length[req_index] = len(sequence.tokens)
        self.computed[req_index] = computed
        self.draft_computed[req_index] = draft_computed
        self.published[req_index] = sequence.hits
        self.finite[req_index] = True
        self.tree_sizes[req_index] = 0

    def remove_request(self, req_index: int) -> None:
        del self.sequences[req_index]
        self.page_count[req_index] = 0

    def launch(self, scheduler_output: SchedulerOutput) -> None:
        entries = scheduler_output.entries
        req_indices = entries.req_indices
        self.pending_steps[req_indices] += 1
        for sums, counts in zip(self._pending, scheduler_output.table[_COUNTED], strict=True):
            sums[req_indices] += counts
        self.pending_tree_size[req_indices] = entries.next_tree_size
        if self._draft_slots_ahead:
            num_tokens = entries.num_scheduled_tokens + entries.num_draft_tokens
            unread = self._since_draft_extend[req_indices] + num_tokens
            self._since_draft_extend[req_indices] = np.where(entries.draft_extends, 0, unread)

    def finish_step(self, scheduler_output: SchedulerOutput) -> None:
        req_indices = scheduler_output.entries.req_indices
        self.pending_steps[req_indices] -= 1
        for sums, counts in zip(self._pending, scheduler_output.table[_COUNTED], strict=True):
            sums[req_indices] -= counts

    def shorten(self, scheduler_output: SchedulerOutput, entry: int, nodes: int) -> None:
        """A request verifies only `nodes` of its tree in its only pending step. With 0 it sits out."""
        entries = scheduler_output.entries
        req_index = entries.req_indices[entry]
        entries.num_draft_tokens[entry] = max(nodes - 1, 0)
        if not nodes:
            scheduler_output.table[_COUNTED, entry] = 0
            entries.next_tree_size[entry] = 0
            self.pending_tree_size[req_index] = 0
        self._pending[:, req_index] = scheduler_output.table[_COUNTED, entry]

    def active(self) -> tuple[Ints, Ints]:
        """The requests that have a step to take: those that decode, and those with a prompt left."""
        shortest = self.length + self.pending_samples
        ending = (self.pending_samples > 0) & (self.outbound | (shortest >= self.max_len))
        ready = self.running & ~(self.paused | self.awaits_images | ending)
        uncomputed = shortest - self.computed - self.pending_scheduled
        decodes = (uncomputed == 1) & (shortest > self.prompt_len)
        return (ready & decodes).nonzero()[0], (ready & ~decodes).nonzero()[0]

    def uncomputed(self, req_index: int) -> int:
        """The tokens that no step has been given yet."""
        shortest = self.length[req_index] + self.pending_samples[req_index]
        return int(shortest - self.next_position(req_index))

    def next_position(self, req_index: int) -> int:
        """Where a prompt's next chunk starts."""
        return int(self.computed[req_index] + self.pending_scheduled[req_index])

    def longest(self, req_indices: Ints) -> Ints:
        """The most tokens that each can have once its pending steps are read."""
        return (self.length + self.pending_samples + self.pending_draft_tokens)[req_indices]

    def room(self, req_indices: Ints) -> Ints:
        """At most how many more tokens each may generate after its pending steps."""
        return (self.max_len - self.length - self.pending_samples)[req_indices]

    def has_options(self, req_indices: Ints) -> Flags:
        """Whether each one's next step has a bias, a penalty, a mask or logprobs."""
        return (self.options | (self.length < self.min_len))[req_indices]

    def any_model_trees(self) -> bool:
        """Whether the latest step of any running request grew it a tree, or is growing one."""
        return bool(np.count_nonzero(self.pending_tree_size[self.running]))

    def settled(self, req_indices: Ints) -> Flags:
        """Whether the host knows each one's last token and tree."""
        settled: Flags = (self.pending_scheduled + self._pending_extends)[req_indices] == 0
        return settled

    def draft_backlog(self, req_indices: Ints) -> Ints:
        """At most how many tokens the draft model will be behind, once the pending steps have run."""
        if not self._draft_slots_ahead:
            # Such a model reads the target's hidden states, which last only for their step.
            return np.zeros(len(req_indices), np.int64)
        behind_now = self.computed + self._draft_slots_ahead - self.draft_computed
        behind = behind_now + self.pending_scheduled + self.pending_draft_tokens
        return np.where(self._pending_extends, self._since_draft_extend, behind)[req_indices]
