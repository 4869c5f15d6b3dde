"""Networks are built with no memory for their weights."""

from concurrent.futures import ThreadPoolExecutor

from torch import nn

from pdspec.loader.modules import without_weights


def test_only_this_threads_modules_go_without_weights():
    with ThreadPoolExecutor(1) as pool, without_weights():
        assert nn.Linear(2, 2).weight.is_meta
        assert not pool.submit(nn.Linear, 2, 2).result().weight.is_meta
    assert not nn.Linear(2, 2).weight.is_meta
