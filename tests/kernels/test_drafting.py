"""The C++ that lays out a draft's batches and builds its trees, against the reference."""

import pytest

from pdspec.kernels.native import NativeKernels
from pdspec.runner.check import index_cases, tree_cases
from pdspec.runner.check.trial import Trial
from pdspec.runner.sizes import Sizes
from tests.support import blocks, checkpoints
from tests.support.offline import small_config


@pytest.mark.parametrize("drafter", ["DFLASH", "STANDALONE"])
@pytest.mark.parametrize("tree", [(3, 3, 8), (3, 32, 64), (4, 1, 5), (1, 70, 9)], ids=str)
def test_results_are_the_references(tmp_path, drafter, tree):
    target = checkpoints.save(tmp_path / "target", checkpoints.random_model())
    draft = blocks.write(tmp_path / "draft", blocks.config_of("z-lab"))
    kernels = NativeKernels(1)
    config = small_config({"target": target, "STANDALONE": target, "DFLASH": draft}, drafter, tree)
    trial = Trial(Sizes.read(config, kernels), kernels, thorough=True)
    comparisons = [*index_cases.indexing(trial), *tree_cases.top(trial), *tree_cases.build_trees(trial)]
    assert "children" in {each.case for each in comparisons}
    assert [each for each in comparisons if each.error] == []
