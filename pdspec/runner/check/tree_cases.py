"""Cases for the operations on trees. Both sides are given the very same scores, so ties must fall the same way."""

from collections.abc import Iterator

import torch

from pdspec.device.batch import Candidates, Trees
from pdspec.runner.check.trial import Comparison, Trial, error_of

_REQUESTS = 6


def top(trial: Trial) -> Iterator[Comparison]:
    tree = trial.sizes.tree
    if not tree or tree.steps == 1:
        return
    widths = {tree.topk, tree.topk**2} if tree.steps > 2 else {tree.topk}
    for width in sorted(widths):
        scores = trial.integers(-9, 0, _REQUESTS, width) / 4
        yield trial.compare(f"the best {tree.topk} of {width}", "top", scores, tree.topk)


def build_trees(trial: Trial) -> Iterator[Comparison]:
    """Candidates as a drafter finds them: each level has `topk` children for each of `topk` nodes of the last."""
    tree = trial.sizes.tree
    if not tree or not tree.num_draft_tokens:
        return
    parents = [torch.zeros(_REQUESTS, tree.topk, dtype=torch.int64)]
    scores = [trial.integers(-4, 1, _REQUESTS, tree.topk) / 4]
    first = 1  # the number of the last level's first candidate
    for _ in range(1, tree.steps):
        best_scores, best = trial.reference.top(scores[-1], tree.topk)
        drops = trial.integers(-4, 1, _REQUESTS, tree.topk**2) / 4
        parents.append((first + best).repeat_interleave(tree.topk, 1))
        first += scores[-1].shape[1]
        scores.append(best_scores.repeat_interleave(tree.topk, 1) + drops)
    all_scores = torch.cat(scores, 1)
    tokens = trial.integers(0, trial.sizes.target.vocab_size, *all_scores.shape)
    candidates = Candidates(tokens, all_scores, torch.cat(parents, 1))
    case = f"{tree.num_draft_tokens} of {all_scores.shape[1]} candidates"
    yield trial.compare(case, "build_trees", candidates, tree.num_draft_tokens, tree.steps)


def accept(trial: Trial) -> Iterator[Comparison]:
    nodes = trial.sizes.nodes
    if nodes == 1:
        return
    counts = [nodes - 1, nodes - 1, nodes - 1, nodes // 2, nodes - 1, nodes // 2, 1, 0]
    # The last four are chains, whose paths end only where their draft tokens do.
    shapes = [trial.tree(nodes, reach=3 if request < 4 else 1) for request in range(len(counts))]
    parents = torch.tensor([parents for parents, _ in shapes])
    masks = torch.tensor([masks for _, masks in shapes])
    node = torch.arange(nodes)
    depths = (masks[:, :, None] >> node & 1).sum(2) - 1
    trees = Trees(node.repeat(len(counts), 1), parents, depths, masks)
    # The target accepts each node's last child, so paths are long and take late branches.
    samples = torch.zeros_like(parents).scatter_reduce(1, parents, trees.tokens, "amax")
    samples[0] = nodes  # it accepts nothing of the first request
    num_draft_tokens = torch.tensor(counts)

    actual = trial.run("accept", trees, num_draft_tokens, samples)
    expected = trial.reference.accept(trees, num_draft_tokens, samples)
    # Past its depth a path may hold any node.
    free = (node > expected.depth[:, None]) & (actual.path >= 0) & (actual.path < nodes)
    expected = expected._replace(path=torch.where(free, actual.path, expected.path))
    yield Comparison(f"trees of {nodes}", error_of(actual, expected))
