import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdspec.core.step import Tree
from pdspec.spec.fusion import fuse


def by_path(tree):
    paths = [()]
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        paths.append((*paths[parent], token))  # fails unless parents come first
    return dict(zip(paths[1:], tree.accept_probs, strict=True))


@st.composite
def trees(draw):
    paths = {(): 1.0}
    tree = Tree([], [], [])
    for _ in range(draw(st.integers(0, 8))):
        parent = draw(st.sampled_from(list(paths)))
        path = (*parent, draw(st.integers(0, 2)))
        if path not in paths:
            paths[path] = paths[parent] * draw(st.sampled_from([0, 0.1, 0.5, 1]))
            tree.tokens.append(path[-1])
            tree.parents.append(list(paths).index(parent))
            tree.accept_probs.append(paths[path])
    return tree


@given(trees(), trees(), st.integers(0, 20))
def test_the_result_is_a_ranked_tree_of_both_with_no_path_twice(first, second, num_draft_tokens):
    fused = fuse(first, second, num_draft_tokens)
    proposed = by_path(first).keys() | by_path(second).keys()
    assert by_path(fused).keys() <= proposed
    assert len(by_path(fused)) == len(fused.tokens) == min(num_draft_tokens, len(proposed))
    assert [1, *fused.accept_probs] == sorted([1, *fused.accept_probs], reverse=True)


def test_a_token_of_both_trees_outranks_either_alone_and_one_source_extends_the_other():
    model = Tree([1, 2], [0, 0], [0.4, 0.3])
    ngram = Tree([2, 7], [0, 1], [0.3, 0.27])
    assert by_path(fuse(model, ngram, 3)) == pytest.approx({(2,): 0.51, (2, 7): 0.459, (1,): 0.4})
