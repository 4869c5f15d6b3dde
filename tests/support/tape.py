"""A CUDA graph's rules, on CPU: record a function's tensor operations once, and replay them without its Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_HOST = {aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default, aten.lift_fresh.default}


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in _HOST, f"{op} moves data between host and device, which a graph cannot hold"
        result = op(*args, **kwargs or {})
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        fresh = [leaf.untyped_storage().data_ptr() not in given for leaf in tree_leaves(result)]
        if op._schema.is_mutable or any(fresh):  # a view needs no replay: its memory stays where it is
            self.calls.append((op, args, kwargs or {}, tree_leaves(result), fresh))
        return result


def record(function):
    """As in a graph, each operation reads and writes the very memory that it did when it was recorded."""
    with _Tape() as tape:
        results = function()

    def replay():
        for op, args, kwargs, outputs, fresh in tape.calls:
            for output, value, is_fresh in zip(outputs, tree_leaves(op(*args, **kwargs)), fresh, strict=True):
                if is_fresh:
                    output.copy_(value)
        return results

    return replay
