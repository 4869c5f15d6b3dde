"""The host's part in speculation: chooses each request's tree, for a batch at a time.

A tree is the draft model's, n-grams, a fusion of both, or any of those as a grammar refines it.
For each step the engine calls `propose`, schedules, calls `attach_trees`, and once it has read
the step, `observe_step`.
"""

import time
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.config import NgramConfig
from pdspec.core.step import Flags, Floats, Ints, SchedulerOutput, StepOutput, Tree
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.steps import Committed
from pdspec.scheduling.table import RequestTable
from pdspec.spec.acceptance_samples import NO_REQUESTS, AcceptanceSampler
from pdspec.spec.budget import StepForecast
from pdspec.spec.host_budget import HostBudget
from pdspec.spec.model_trees import ModelTrees
from pdspec.spec.ngram import NgramDrafter
from pdspec.spec.policy import Speculation
from pdspec.spec.record import Source, TrackRecord


class TreeRefiner(Protocol):
    """Fits trees to their requests' grammars."""

    def __bool__(self) -> bool:
        """Whether any request has a grammar."""

    def refine(self, trees: dict[Sequence, Tree], max_draft_tokens: int, /) -> dict[Sequence, Tree]:
        """Each tree less what its grammar forbids, plus what it forces. Late requests are left out."""


@dataclass(slots=True)
class Proposal:
    """The trees of one step. The first three fields are by request index."""

    trees: Forest
    host_made: Flags  # if not, the tree is the draft model's, which the device already has
    sources: Ints
    on_time: Ints  # the requests for which the host drafted with their last tokens in hand
    with_model: bool = False  # whether any request may have a tree from the draft model
    by_source: dict[Source, Forest] = field(default_factory=dict)  # each drafter's own, to calibrate it
    sampled_requests: Ints = field(default_factory=lambda: NO_REQUESTS)  # see AcceptanceSampler


class Proposer:
    def __init__(
        self,
        speculation: Speculation,
        table: RequestTable,
        ngram: NgramConfig | None,
        refiner: TreeRefiner,
        image_placeholder: int | None = None,
    ) -> None:
        max_requests = len(table.running)
        budget = speculation.budget
        self.host = HostBudget(max_requests)
        self.record = TrackRecord(table.sampled, calibrated=bool(budget))
        self.learning = False  # whether a request waits for the trie, so that another turn is due
        self._speculation = speculation
        self._budget = budget
        self._table = table
        self._refiner = refiner
        self._max_draft_tokens = speculation.max_draft_tokens
        self._columns = np.arange(self._max_draft_tokens)
        self._model = ModelTrees(max_requests, self._max_draft_tokens, self.record)
        self._ngram = None
        if ngram:
            self._ngram = NgramDrafter(ngram, max_requests, in_order=not budget, image_placeholder=image_placeholder)
        self._sampler = AcceptanceSampler(budget, self.record, self._max_draft_tokens) if budget else None
        self._latest = self.empty_proposal()  # of the last step that verified trees
        self._blank = self.empty_proposal()  # steps with nothing to propose share its arrays
        self._lone: Sequence | None = None  # a request that has had the worker to itself so far

    def add_request(self, sequence: Sequence, alone: bool) -> None:
        if not self._max_draft_tokens:
            return
        req_index = sequence.req_index
        self._lone = sequence if alone else None
        self._model.add_request(req_index)
        self.host.add_request(req_index)
        if self._ngram and sequence.route is not Route.OUTBOUND:
            self._ngram.add_request(req_index, sequence.tokens, sequence.request.cache_salt)

    def first_token(self, sequence: Sequence) -> None:
        """Another worker has given a reserved request its first token."""
        if self._ngram and sequence.admitted:
            req_indices = np.array([sequence.req_index])
            tokens = np.array([sequence.tokens[-1:]])
            self._ngram.extend(req_indices, tokens, counts=np.ones(1, np.int64))

    def flush(self) -> None:
        if self._ngram:
            self._ngram.reset()

    def empty_proposal(self) -> Proposal:
        max_requests = len(self._table.running)
        host_made = np.zeros(max_requests, bool)
        sources = np.zeros(max_requests, np.int64)
        return Proposal(Forest(max_requests), host_made, sources, on_time=NO_REQUESTS)

    def worth_waiting(self) -> bool:
        """Whether to read the pending step before scheduling the next, so the host can draft on time."""
        matching = self._ngram and self.host.proposes
        if not self._max_draft_tokens or not (matching or self._refiner):
            return False
        decoding, _ = self._table.active()
        req_indices = decoding[self._speculation.wanted(self._table, decoding)]
        if not matching:
            req_indices = req_indices[self._table.constrained[req_indices]]
        if not self._budget:
            return 0 < len(req_indices) == len(decoding)
        return self.host.waits(req_indices, len(decoding))

    def propose(self) -> Proposal:
        """Puts the size and acceptance probabilities of each decoding request's tree in the table."""
        if not self._max_draft_tokens:
            return self._latest
        began = time.perf_counter()
        table = self._table
        table.tree_sizes.fill(0)
        self._await_trie()
        with_model = self._model_has_trees()
        if not ((self._ngram and self.host.proposes) or with_model or self._refiner):
            return Proposal(self._blank.trees, self._blank.host_made, self._blank.sources, NO_REQUESTS)
        proposal = self.empty_proposal()
        proposal.with_model = with_model
        decoding, _ = table.active()
        req_indices = decoding[self._speculation.wanted(table, decoding)]
        if not len(req_indices):
            return proposal
        settled = table.settled(req_indices)
        on_time = req_indices[settled]

        if proposal.with_model:
            read_sizes = self._model.trees.sizes(req_indices)
            pending_sizes = table.pending_tree_size[req_indices]
            table.tree_sizes[req_indices] = np.where(settled, read_sizes, pending_sizes)
            table.accept_probs[req_indices] = self._model.accept_probs[req_indices]
            began = time.perf_counter()  # the draft model needed the above too, so n-grams are not charged for it
        if self._ngram and self.host.proposes:
            batch_size = len(req_indices)
            proposal.on_time = on_time
            self._propose_ngrams(proposal, self._ngram, on_time, batch_size)
            self._propose_ngrams_ahead(proposal, self._ngram, req_indices[~settled], batch_size)
            if self._budget:
                self.host.proposed(time.perf_counter() - began)
        if self._sampler:
            self._sampler.sample(self._model.trees, proposal.by_source.get(Source.NGRAM), table.running)
        if self._refiner:
            self._apply_grammars(proposal, on_time[table.constrained[on_time]])
        return proposal

    def attach_trees(self, proposal: Proposal, scheduler_output: SchedulerOutput) -> None:
        """Adds to a step the trees that the host made, as far as the step verifies them."""
        if not self._max_draft_tokens:
            return
        self._latest = proposal
        entries = scheduler_output.entries
        if self._sampler:
            proposal.sampled_requests = self._sampler.choose(entries)
        if self._budget and not (len(proposal.on_time) or proposal.by_source):
            self.host.stepped(self._budget.forecast.seconds, saved=0)
            return
        num_host_tokens = entries.num_draft_tokens * proposal.host_made[entries.req_indices]
        if np.count_nonzero(num_host_tokens):
            scheduler_output.nodes = proposal.trees.nodes(entries.req_indices, num_host_tokens)
        if self._budget:
            self._credit_host(proposal, scheduler_output, num_host_tokens, self._budget.forecast)

    def tree(self, proposal: Proposal, req_index: int) -> Tree:
        """What a request verifies in the oldest pending step."""
        trees = proposal.trees if proposal.host_made[req_index] else self._model.trees
        return Tree(*trees.get(req_index))

    def observe_step(
        self, proposal: Proposal, scheduler_output: SchedulerOutput, committed: Committed, step_output: StepOutput
    ) -> None:
        """Compares the step's trees with the tokens that it committed, and takes the next ones."""
        if not self._max_draft_tokens:
            return
        entries = scheduler_output.entries
        req_indices = entries.req_indices
        tokens = step_output.tokens
        counts = committed.counts
        if self._ngram:
            stays_here = ~self._table.outbound[req_indices]
            self._ngram.extend(req_indices, tokens, counts * stays_here)
        had_trees = proposal.with_model and self._model.any_for(req_indices)
        if had_trees:
            proposal.by_source[Source.MODEL] = self._model.trees
        if np.count_nonzero(entries.num_draft_tokens):
            verified = self._verified_trees(proposal, req_indices)
            sources = proposal.sources[req_indices]
            self.record.count_accepted(verified, sources, req_indices, entries.num_draft_tokens, tokens, counts)
        self.record.update_calibration(proposal.by_source, req_indices, tokens, counts)

        if had_trees:
            self.record.watch_for_collapse(self._model.trees, req_indices, tokens, counts)
        if had_trees or step_output.tree_tokens.size:
            self._model.update(req_indices, committed.live, step_output)
        if self._sampler and len(proposal.sampled_requests):
            self._sampler.trees_grown(proposal.sampled_requests)
            self._model.take_as_typical(proposal.sampled_requests)

    def _model_has_trees(self) -> bool:
        """If not, as while the budget rests the draft model, the host has nothing to do for it."""
        if not self._speculation.needs.tree:
            return False
        return not self._sampler or self._sampler.due or self._table.any_model_trees()

    def _await_trie(self) -> None:
        """Without a budget, a lone request's trees must not depend on timing. Its wait delays nobody."""
        if not self._ngram or self._budget:
            return
        if self.learning:
            self._table.paused[:] = False
        self.learning = False
        caught_up = self._ngram.catch_up()
        lone = self._lone
        if not caught_up and lone and lone.admitted and lone.has_output:
            self.learning = True
            self._table.paused[lone.req_index] = True

    def _propose_ngrams(self, proposal: Proposal, ngram: NgramDrafter, req_indices: Ints, batch_size: int) -> None:
        """For requests whose last tokens the host has. A match is fused with the draft model's tree."""
        if not len(req_indices):
            return
        calibrated = self.record.calibrated
        matches = ngram.propose(req_indices, batch_size)
        proposal.by_source[Source.NGRAM] = matches
        matched = req_indices[matches.sizes(req_indices) > 0]
        if not len(matched):
            return
        ngram_trees = calibrated(Source.NGRAM, matches, matched)
        self._use_trees(proposal, Source.NGRAM, ngram_trees, matched)
        if proposal.with_model:
            both = matched[self._model.trees.sizes(matched) > 0]
            model_trees = calibrated(Source.MODEL, self._model.trees, both)
            fused = model_trees.fuse(ngram_trees, both, self._max_draft_tokens)
            proposal.by_source[Source.FUSED] = fused
            self._use_trees(proposal, Source.FUSED, calibrated(Source.FUSED, fused, both), both)

    def _propose_ngrams_ahead(
        self, proposal: Proposal, ngram: NgramDrafter, req_indices: Ints, batch_size: int
    ) -> None:
        """For requests whose last tokens are still on the device. If mispredicted, a tree is only wasted."""
        table = self._table
        req_indices = req_indices[table.pending_samples[req_indices] == 1]
        if not len(req_indices):
            return
        pending = self._verified_trees(self._latest, req_indices)
        pending_sizes = table.pending_draft_tokens[req_indices]
        matches = ngram.propose_ahead(req_indices, batch_size, pending, pending_sizes)
        proposal.by_source[Source.AHEAD] = matches
        ngram_trees = self.record.calibrated(Source.AHEAD, matches, req_indices)
        from_ngrams = ngram_trees.accept_probs(req_indices, self._max_draft_tokens).sum(1)
        from_model = self._expected_accepted(table.accept_probs[req_indices], table.tree_sizes[req_indices])
        self._use_trees(proposal, Source.NGRAM, ngram_trees, req_indices[from_ngrams > from_model])

    def _apply_grammars(self, proposal: Proposal, req_indices: Ints) -> None:
        """A request whose grammar is late is paused."""
        if not len(req_indices):
            return
        table = self._table
        trees = {table.sequences[index]: self.tree(proposal, index) for index in req_indices.tolist()}
        refined = self._refiner.refine(trees, self._max_draft_tokens)
        for sequence in trees:
            if tree := refined.get(sequence):
                proposal.trees.set(sequence.req_index, tree.tokens, tree.parents, tree.accept_probs)
            else:
                table.paused[sequence.req_index] = True
        # Metrics count a tree of forced tokens alone as n-grams.
        only_forced = ~proposal.host_made[req_indices] & (self._model.trees.sizes(req_indices) == 0)
        proposal.sources[req_indices[only_forced]] = Source.NGRAM
        if not len(proposal.on_time):
            proposal.on_time = req_indices
        self._show_scheduler(proposal, proposal.trees, req_indices)

    def _use_trees(self, proposal: Proposal, source: Source, trees: Forest, req_indices: Ints) -> None:
        proposal.trees.copy(trees, req_indices)
        proposal.sources[req_indices] = source
        self._show_scheduler(proposal, trees, req_indices)

    def _show_scheduler(self, proposal: Proposal, trees: Forest, req_indices: Ints) -> None:
        """Has these requests scheduled by the host's trees, in place of the draft model's."""
        proposal.host_made[req_indices] = True
        self._table.accept_probs[req_indices] = trees.accept_probs(req_indices, self._max_draft_tokens)
        self._table.tree_sizes[req_indices] = trees.sizes(req_indices)

    def _verified_trees(self, proposal: Proposal, req_indices: Ints) -> Forest:
        """The trees of the oldest pending step, the draft model's too."""
        if proposal.with_model:
            proposal.trees.copy(self._model.trees, req_indices[~proposal.host_made[req_indices]])
        return proposal.trees

    def _credit_host(
        self, proposal: Proposal, scheduler_output: SchedulerOutput, num_host_tokens: Ints, forecast: StepForecast
    ) -> None:
        """Credits the host with what its trees are expected to gain over the draft model's."""
        req_indices = scheduler_output.entries.req_indices
        shares = np.zeros(len(self._table.running))  # by request index
        saved_seconds = 0.0
        if scheduler_output.nodes is not None:
            from_host = self._expected_accepted(self._table.accept_probs[req_indices], num_host_tokens)
            num_model_tokens = np.minimum(num_host_tokens, self._model.trees.sizes(req_indices))
            from_model = self._expected_accepted(self._model.accept_probs[req_indices], num_model_tokens)
            gained = np.maximum(from_host - from_model, 0)
            shares[req_indices] = gained / (1 + from_host)
            saved_seconds = forecast.saved_seconds * float(gained.sum()) / forecast.accepted_tokens
        self.host.gained(proposal.on_time, shares[proposal.on_time])
        self.host.stepped(forecast.seconds, saved_seconds)

    def _expected_accepted(self, accept_probs: Floats, num_draft_tokens: Ints) -> Floats:
        """[requests]: the accepted tokens to expect, if each verifies its first `num_draft_tokens`."""
        verified = self._columns < num_draft_tokens[:, None]
        expected: Floats = (accept_probs * verified).sum(1)
        return expected
