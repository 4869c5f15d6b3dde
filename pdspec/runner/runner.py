"""Sends a scheduler output to the device, runs the step, and reads the result back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdspec.core.step import Entries, Ints, Masks, Phase, SchedulerOutput, StepOutput
from pdspec.device.copies import Download, upload, using
from pdspec.device.mrope import Positions
from pdspec.device.request_states import RequestStates
from pdspec.distributed.group import Group
from pdspec.runner.graphs import Graphs, padding
from pdspec.runner.images import ImageUploader
from pdspec.runner.step import PROB_UNIT, ScheduledBatch, Shape, Step
from pdspec.sampling.options import LOGPROB_COLUMNS, unpack_logprobs
from pdspec.spec.drafter import Drafter

_BATCH_FIELDS = len(ScheduledBatch._fields)  # they are the first of Entries'
_DEPTH_FIELD = 4  # of SchedulerOutput.nodes


@dataclass(frozen=True, slots=True)
class Begun:
    """A step whose target pass has been launched."""

    scheduler_output: SchedulerOutput
    shape: Shape
    refill: Callable[[Ints], object]  # changes its batch
    rest: Callable[[], Tensor]


@dataclass(frozen=True, slots=True)
class PendingStep:
    """A step that has been launched."""

    entries: Entries
    width: int
    tree_end: int  # the column of `results` where the trees end, and any logprobs begin
    results: Download
    echoes: dict[int, Download]  # by entry

    def wait(self) -> StepOutput:
        """Waits for the step. By then every rank has written its pages, so a peer may be told to read them."""
        tensor = self.results.wait()
        results = tensor.numpy()  # [requests, 1 + width + 3 * tree size + any logprobs]
        counts = results[:, 0] + 1
        trees = results[:, 1 + self.width : self.tree_end]
        size = trees.shape[1] // 3
        logprobs = self.entries.logprobs
        token_logprobs = {}
        if results.shape[1] > self.tree_end:
            for entry in (logprobs >= 0).nonzero()[0].tolist():
                packed = tensor[entry, self.tree_end :].int().view(torch.float32).view(self.width, LOGPROB_COLUMNS)
                token_logprobs[entry] = unpack_logprobs(packed[: counts[entry]], int(logprobs[entry]))
        return StepOutput(
            counts,
            tokens=results[:, 1 : 1 + self.width].copy(),
            tree_sizes=(self.entries.next_tree_size > 0) * size,
            tree_tokens=trees[:, :size].copy(),
            tree_parents=trees[:, size : 2 * size].copy(),
            tree_accept_probs=trees[:, 2 * size :].astype(np.float32) / np.float32(PROB_UNIT),
            token_logprobs=token_logprobs,
            echoed={entry: unpack_logprobs(echo.wait(), int(logprobs[entry])) for entry, echo in self.echoes.items()},
        )


class Runner:
    """On a GPU each call returns as soon as its work is queued."""

    def __init__(
        self,
        step: Step,
        states: RequestStates,
        drafter: Drafter | None,
        group: Group,
        upload_images: ImageUploader,
        positions: Positions | None,
    ) -> None:
        self.graphs = Graphs(step, states)
        self.expert_loads = step.expert_loads
        # Tells the other ranks, which run the step too.
        self.on_scheduled: Callable[[SchedulerOutput | Masks], None] = lambda message: None
        self._step = step
        self._states = states
        self._drafter = drafter
        self._group = group
        self._upload_images = upload_images
        self._positions = positions

    @torch.inference_mode()
    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        """For a scheduler output that has no entries."""
        self.on_scheduled(scheduler_output)
        with using(self._states.device):
            self._upload(scheduler_output)

    def launch(self, scheduler_output: SchedulerOutput, masks: Masks | None = None) -> PendingStep:
        return self.finish(self.begin(scheduler_output), masks)

    @torch.inference_mode()
    def begin(self, scheduler_output: SchedulerOutput) -> Begun:
        """Launches what needs no grammar mask. No other step may begin until this one is finished."""
        self.on_scheduled(scheduler_output)
        device = self._states.device
        with using(device):
            self._upload(scheduler_output)
            entries = scheduler_output.table[:_BATCH_FIELDS]
            shape = self._shape(scheduler_output)
            fits_a_graph = not (scheduler_output.echoes or scheduler_output.images)
            if fits_a_graph and (bucket := self.graphs.covering(shape)):
                halves = self.graphs.prepare(bucket, entries)
                halves.first()
                return Begun(scheduler_output, bucket, lambda changed: self.graphs.fill(bucket, changed), halves.second)

            inputs = upload(entries, device)
            batch = ScheduledBatch(*inputs)

            def refill(changed: Ints) -> None:
                inputs.copy_(upload(changed, device))

            if scheduler_output.phase is Phase.RESUME:
                return Begun(scheduler_output, shape, refill, lambda: self._step(batch, shape))
            images = self._upload_images(scheduler_output) if scheduler_output.images else None
            forwarded = self._step.forward(batch, shape, images)
            return Begun(scheduler_output, shape, refill, lambda: self._step.finish(forwarded, batch, shape))

    @torch.inference_mode()
    def finish(self, begun: Begun, masks: Masks | None = None) -> PendingStep:
        """`masks` must be given exactly when the step has masked requests."""
        scheduler_output = begun.scheduler_output
        shape = begun.shape
        device = self._states.device
        if masks:
            self.on_scheduled(masks)
        with using(device):
            if masks:
                self._apply(masks, begun)
            results = begun.rest()
            echoes = self._echo(scheduler_output)
            self._group.barrier(device)
            tree_end = columns = results.shape[1]
            if shape.options:
                tree_end -= shape.width * LOGPROB_COLUMNS
                if scheduler_output.entries.logprobs.max() < 0:
                    columns = tree_end
            wanted = results[: len(scheduler_output.entries.req_indices), :columns]
            return PendingStep(scheduler_output.entries, shape.width, tree_end, Download(wanted), echoes)

    def _upload(self, scheduler_output: SchedulerOutput) -> None:
        for new_request in scheduler_output.new_requests:
            self._states.add_request(new_request)
            self._step.options.add_request(new_request)
            if self._positions:
                self._positions.add_request(new_request.req_index, new_request.images)
            if self._drafter:
                self._drafter.add_request(new_request.req_index, new_request.draft_computed)
        self._states.grant(scheduler_output.grants)
        self._step.caches.upload(scheduler_output)
        if scheduler_output.nodes is not None:
            self._states.set_trees(scheduler_output.nodes)

    def _apply(self, masks: Masks, begun: Begun) -> None:
        entries = begun.scheduler_output.entries
        self._step.options.mask(entries.req_indices[masks.entries], masks.nodes, masks.bits)
        if (masks.nodes <= entries.num_draft_tokens[masks.entries]).any():
            table = begun.scheduler_output.table[:_BATCH_FIELDS].copy()
            table[ScheduledBatch._fields.index("num_draft_tokens"), masks.entries] = masks.nodes - 1
            table[:, masks.entries[masks.nodes == 0]] = padding(self._states)
            begun.refill(table)

    def _shape(self, scheduler_output: SchedulerOutput) -> Shape:
        entries = scheduler_output.entries
        requests = len(entries.req_indices)
        num_draft_tokens = int(entries.num_draft_tokens.sum())
        num_extend_tokens = 0
        drafting = 0
        if self._drafter:
            accepted = self._deepest_paths(scheduler_output, self._drafter)
            unread = entries.draft_backlog + entries.num_scheduled_tokens + accepted
            num_extend_tokens = int(unread @ entries.draft_extends)
            drafting = int(np.count_nonzero(entries.next_tree_size))
        return Shape(
            scheduler_output.phase,
            requests,
            num_tokens=int(entries.num_scheduled_tokens.sum()) + num_draft_tokens,
            nodes=requests + num_draft_tokens,
            width=1 + int(entries.num_draft_tokens.max()) if num_draft_tokens else 1,
            num_extend_tokens=num_extend_tokens,
            drafting=drafting,
            depth=scheduler_output.depth if drafting else 0,
            options=scheduler_output.phase is not Phase.RESUME and bool(entries.options.any()),
        )

    def _deepest_paths(self, scheduler_output: SchedulerOutput, drafter: Drafter) -> Ints:
        """The most draft tokens that each request can have accepted."""
        grown: Ints = np.minimum(scheduler_output.entries.num_draft_tokens, drafter.shape.steps)
        if scheduler_output.nodes is None:
            return grown
        by_request = np.zeros(self._states.padding_index, np.int64)
        np.maximum.at(by_request, scheduler_output.nodes[0], scheduler_output.nodes[_DEPTH_FIELD])
        from_host = by_request[scheduler_output.entries.req_indices]
        return np.where(from_host, from_host, grown)

    def _echo(self, scheduler_output: SchedulerOutput) -> dict[int, Download]:
        entries = scheduler_output.entries
        echoes = {}
        for echo in scheduler_output.echoes:
            earlier = (entries.num_scheduled_tokens + entries.num_draft_tokens)[: echo.entry]
            first_index = int(earlier.sum()) + echo.first_index
            tokens = upload(echo.tokens, self._states.device)
            echoes[echo.entry] = Download(self._step.echo(first_index, tokens, int(entries.logprobs[echo.entry])))
        return echoes
