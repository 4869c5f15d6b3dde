"""Carries out plans: sends them to the device, runs the step, and reads the result back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdspec.core.step import Entries, Ints, Masks, Outcomes, Phase, Plan
from pdspec.device.copies import Download, upload, using
from pdspec.device.request_states import Seats
from pdspec.distributed.group import Group
from pdspec.runner.graphs import Graphs, padding
from pdspec.runner.step import CHANCE_UNIT, Batch, Shape, Step
from pdspec.sampling.options import SCORE_COLUMNS, unpack_scores
from pdspec.spec.tree_drafter import ModelDrafter

_BATCH_FIELDS = len(Batch._fields)  # they are the first of Entries'
_DEPTH_FIELD = 4  # of Plan.nodes


@dataclass(frozen=True, slots=True)
class Begun:
    """A step whose target pass has been launched."""

    plan: Plan
    shape: Shape
    refill: Callable[[Ints], object]  # changes its batch
    rest: Callable[[], Tensor]


@dataclass(frozen=True, slots=True)
class Flight:
    """A step that has been launched."""

    work: Entries
    width: int
    tree_end: int  # the column of `results` where the trees end, and any scores begin
    results: Download
    echoes: dict[int, Download]  # by entry

    def land(self) -> Outcomes:
        """Waits for the step. By then every rank has written its pages, so a peer may be told to read them."""
        tensor = self.results.wait()
        results = tensor.numpy()
        counts = results[:, 0] + 1
        trees = results[:, 1 + self.width : self.tree_end]
        size = trees.shape[1] // 3
        logprobs = self.work.logprobs
        scores = {}
        scored = (logprobs >= 0).nonzero()[0].tolist() if results.shape[1] > self.tree_end else ()
        for entry in scored:
            rows = tensor[entry, self.tree_end :].int().view(torch.float32).view(self.width, SCORE_COLUMNS)
            scores[entry] = unpack_scores(rows[: counts[entry]], int(logprobs[entry]))
        return Outcomes(
            counts,
            tokens=results[:, 1 : 1 + self.width].copy(),
            tree_sizes=(self.work.drafts > 0) * size,
            tree_tokens=trees[:, :size].copy(),
            tree_parents=trees[:, size : 2 * size].copy(),
            tree_chances=trees[:, 2 * size :].astype(np.float32) / np.float32(CHANCE_UNIT),
            scores=scores,
            echoed={entry: unpack_scores(echo.wait(), int(logprobs[entry])) for entry, echo in self.echoes.items()},
        )


class Runner:
    """On a GPU each call returns as soon as its work is queued."""

    def __init__(self, step: Step, seats: Seats, drafter: ModelDrafter | None, group: Group) -> None:
        self.graphs = Graphs(step, seats)
        self.on_plan: Callable[[Plan | Masks], None] = lambda message: None  # for the other ranks, which run it too
        self._step = step
        self._seats = seats
        self._drafter = drafter
        self._group = group

    @torch.inference_mode()
    def seat(self, plan: Plan) -> None:
        """For a plan that has no work."""
        self.on_plan(plan)
        with using(self._seats.device):
            self._upload(plan)

    def launch(self, plan: Plan, masks: Masks | None = None) -> Flight:
        return self.finish(self.begin(plan), masks)

    @torch.inference_mode()
    def begin(self, plan: Plan) -> Begun:
        """Launches what needs no grammar mask. No other step may begin until this one is finished."""
        self.on_plan(plan)
        device = self._seats.device
        with using(device):
            self._upload(plan)
            entries = plan.table[:_BATCH_FIELDS]
            shape = self._shape(plan)
            if not plan.echoes and (bucket := self.graphs.covering(shape)):
                halves = self.graphs.prepare(bucket, entries)
                halves.first()
                return Begun(plan, bucket, lambda changed: self.graphs.fill(bucket, changed), halves.second)

            inputs = upload(entries, device)
            batch = Batch(*inputs)

            def refill(changed: Ints) -> None:
                inputs.copy_(upload(changed, device))

            if plan.phase is Phase.RESUME:
                return Begun(plan, shape, refill, lambda: self._step(batch, shape))
            forwarded = self._step.forward(batch, shape)
            return Begun(plan, shape, refill, lambda: self._step.finish(forwarded, batch, shape))

    @torch.inference_mode()
    def finish(self, begun: Begun, masks: Masks | None = None) -> Flight:
        """`masks` must be given exactly when the plan has masked requests."""
        plan = begun.plan
        shape = begun.shape
        device = self._seats.device
        if masks:
            self.on_plan(masks)
        with using(device):
            if masks:
                self._apply(masks, begun)
            results = begun.rest()
            echoes = self._echo(plan)
            self._group.fence(device)
            tree_end = results.shape[1] - shape.width * SCORE_COLUMNS * shape.options
            columns = None if shape.options and plan.work.logprobs.max() >= 0 else tree_end
            wanted = results[: len(plan.work.seats), :columns]
            return Flight(plan.work, shape.width, tree_end, Download(wanted), echoes)

    def _upload(self, plan: Plan) -> None:
        for seating in plan.seatings:
            self._seats.seat(seating)
            self._step.options.seat(seating)
            if self._drafter:
                self._drafter.seat(seating.seat, seating.absorbed)
        self._seats.grant(plan.grants)
        if plan.nodes is not None:
            self._seats.plant(plan.nodes)

    def _apply(self, masks: Masks, begun: Begun) -> None:
        work = begun.plan.work
        self._step.options.mask(work.seats[masks.entries], masks.nodes, masks.bits)
        if (masks.nodes <= work.guesses[masks.entries]).any():
            entries = begun.plan.table[:_BATCH_FIELDS].copy()
            entries[Batch._fields.index("guesses"), masks.entries] = masks.nodes - 1
            entries[:, masks.entries[masks.nodes == 0]] = padding(self._seats)
            begun.refill(entries)

    def _shape(self, plan: Plan) -> Shape:
        work = plan.work
        requests = len(work.seats)
        guesses = int(work.guesses.sum())
        draft_rows = drafting = 0
        if self._drafter:
            accepted = self._deepest_paths(plan, self._drafter)
            draft_rows = int((work.lag + work.known + accepted) @ work.absorbs)
            drafting = int(np.count_nonzero(work.drafts))
        return Shape(
            plan.phase,
            requests,
            rows=int(work.known.sum()) + guesses,
            nodes=requests + guesses,
            width=1 + int(work.guesses.max()) if guesses else 1,
            draft_rows=draft_rows,
            drafting=drafting,
            depth=plan.depth if drafting else 0,
            options=plan.phase is not Phase.RESUME and bool(work.options.any()),
        )

    def _deepest_paths(self, plan: Plan, drafter: ModelDrafter) -> Ints:
        """The most guesses that each request can have accepted."""
        grown: Ints = np.minimum(plan.work.guesses, drafter.shape.steps)
        if plan.nodes is None:
            return grown
        by_seat = np.zeros(self._seats.sink, np.int64)
        np.maximum.at(by_seat, plan.nodes[0], plan.nodes[_DEPTH_FIELD])
        planted = by_seat[plan.work.seats]
        return np.where(planted, planted, grown)

    def _echo(self, plan: Plan) -> dict[int, Download]:
        work = plan.work
        echoes = {}
        for echo in plan.echoes:
            row = int((work.known + work.guesses)[: echo.entry].sum()) + echo.first_row
            tokens = upload(echo.tokens, self._seats.device)
            echoes[echo.entry] = Download(self._step.echo(row, tokens, int(work.logprobs[echo.entry])))
        return echoes
