"""What takes the place of PyTorch's TCPStore and of its pickles."""

import json
from datetime import timedelta

import pytest
import torch
from torch import distributed

from pdspec.distributed import objects
from pdspec.distributed.store import RelayedStore, Table
from pdspec.loader.checkpoint import TensorSpec


def test_the_store_acts_as_pytorchs_own_when_called_from_cpp():
    def exercise(inner):
        store = distributed.PrefixStore("group", inner).clone()
        results = [store.check(["a"]), store.set("a", b"\x00\xff"), store.get("a"), store.check(["a", "b"])]
        results += [store.add("n", 2), store.add("n", -5), store.get("n"), store.wait(["a", "n"])]
        for expected in ("x", "", "x", "y"):
            results.append(store.compare_set("c", expected, f"{expected}y"))
        return [*results, store.delete_key("a"), store.delete_key("a"), store.check(["a"])]

    relayed = RelayedStore(0, Table().apply)
    assert exercise(relayed) == exercise(distributed.HashStore())
    with pytest.raises(TimeoutError, match="no rank set absent"):
        relayed.wait(["absent"], timedelta(milliseconds=20))


def test_gathered_values_keep_their_types():
    value = {("name", (range(2, 5), range(7))): [2**70, None, {1.5}], "spec": TensorSpec((2, 3), torch.bfloat16)}
    restored = objects.loads(objects.dumps(value))
    assert restored == value
    assert restored["spec"].dtype is torch.bfloat16
    with pytest.raises(TypeError, match="cannot exchange a Tensor"):
        objects.dumps(torch.zeros(1))


@pytest.mark.parametrize(
    "flat",
    [["record", "builtins", "print", "x"], ["record", "pdspec.loader.checkpoint", "Weights", 1], ["dtype", "load"]],
)
def test_gathered_values_name_nothing_to_call(flat):
    with pytest.raises(ValueError, match="is not"):
        objects.loads(json.dumps(flat).encode())
