"""Carries out plans: sends them to the device, runs the step, and reads the result back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pdspec.core.plan import Outcome, Plan, Tree, Work
from pdspec.core.request import Score
from pdspec.drafting.calibration import depths
from pdspec.drafting.model import ModelDrafter
from pdspec.kernels.copies import Download, upload, using
from pdspec.kernels.group import Group
from pdspec.kernels.seats import Seats
from pdspec.runner.graphs import Graphs
from pdspec.runner.step import CHANCE_UNIT, Batch, Shape, Step
from pdspec.sampling.options import SCORE_COLUMNS, unpack_scores


@dataclass(frozen=True, slots=True)
class Flight:
    """A step that has been launched."""

    work: Sequence[Work]
    shape: Shape
    results: Download
    echoes: dict[int, Download]  # by seat

    def land(self) -> list[Outcome]:
        """Waits for the step. By then every rank has written its pages, so a peer may be told to read them."""
        results, width = self.results.wait(), self.shape.width
        end = results.shape[1] - width * SCORE_COLUMNS * self.shape.options
        outcomes = []
        for index, (work, result) in enumerate(zip(self.work, results[:, :end].tolist(), strict=False)):  # then padding
            tokens, tree = result[1 : 2 + result[0]], _unpack_tree(result[1 + width :]) if work.drafts else Tree()
            scores: Sequence[Score] = ()
            if work.logprobs >= 0:
                rows = results[index, end:].int().view(torch.float32).view(width, SCORE_COLUMNS)
                scores = unpack_scores(rows[: len(tokens)], work.logprobs)
            echoed = unpack_scores(self.echoes[work.seat].wait(), work.logprobs) if work.echo else ()
            outcomes.append(Outcome(tokens, tree, scores, echoed))
        return outcomes


class Runner:
    def __init__(self, step: Step, seats: Seats, drafter: ModelDrafter | None, group: Group) -> None:
        self.graphs = Graphs(step, seats)
        self.on_plan: Callable[[Plan], None] = lambda plan: None  # for the other ranks, which must run it too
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

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Flight:
        """On a GPU this returns as soon as the step is queued."""
        self.on_plan(plan)
        device = self._seats.device
        with using(device):
            self._upload(plan)
            entries = [(w.seat, w.known, w.guesses, w.samples, w.absorbs, bool(w.masks)) for w in plan.work]
            shape = self._shape(plan)
            if not any(work.echo for work in plan.work) and (bucket := self.graphs.covering(shape)):
                shape, results = bucket, self.graphs.replay(bucket, entries)
            else:
                results = self._step(Batch(*upload(list(zip(*entries, strict=True)), device)), shape)
            echoes = self._echo(plan)
            self._group.fence(device)
            return Flight(plan.work, shape, Download(results), echoes)

    def _upload(self, plan: Plan) -> None:
        for seating in plan.seatings:
            self._seats.seat(seating)
            self._step.options.seat(seating)
            if self._drafter:
                self._drafter.seat(seating.seat, seating.absorbed)
        self._seats.grant(plan.grants)
        nodes = []
        for work in plan.work:
            levels, masks, tree = [0], [1], work.tree or Tree()
            for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True), 1):
                levels.append(levels[parent] + 1)
                masks.append(masks[parent] | (1 << node if node < 63 else -(1 << 63)))
                nodes.append((work.seat, node, token, parent, levels[node], masks[node]))
        self._seats.plant(np.array(nodes, np.int64).T)
        for work in plan.work:
            if work.masks:
                self._step.options.mask(work.seat, work.masks)

    def _shape(self, plan: Plan) -> Shape:
        known, guesses = sum(work.known for work in plan.work), [work.guesses for work in plan.work]
        draft_rows = 0
        if drafter := self._drafter:
            draft_rows = sum(w.lag + w.known + _deepest_path(w, drafter) for w in plan.work if w.absorbs)
        requests, drafting = len(plan.work), sum(work.drafts > 0 for work in plan.work)
        rows, nodes = known + sum(guesses), requests + sum(guesses)
        options = any(work.penalised or work.masks or work.logprobs >= 0 for work in plan.work)
        depth = plan.depth if drafting else 0
        return Shape(plan.phase, requests, rows, nodes, 1 + max(guesses), draft_rows, drafting, depth, options)

    def _echo(self, plan: Plan) -> dict[int, Download]:
        echoes, row = {}, 0
        for work in plan.work:
            if work.echo:
                tokens = upload(work.echo, self._seats.device)
                echoes[work.seat] = Download(self._step.echo(row + work.echo_row, tokens, work.logprobs))
            row += work.known + work.guesses
        return echoes


def _deepest_path(work: Work, drafter: ModelDrafter) -> int:
    return max(depths(work.tree)[: work.guesses], default=0) if work.tree else min(work.guesses, drafter.shape.steps)


def _unpack_tree(packed: Sequence[int]) -> Tree:
    guesses = len(packed) // 3
    return Tree(packed[:guesses], packed[guesses : 2 * guesses], [c / CHANCE_UNIT for c in packed[2 * guesses :]])
