"""For comparing a Triton kernel with the reference."""

import pytest
import torch
from torch.testing import assert_close

from pdspec.device.batch import ForwardBatch

# The interpreter computes both sides of each `where`, and NumPy warns about the side that is thrown away.
quiet_interpreter = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 3e-3, torch.float32: 3e-5}


def on_device(batch, device, runs=0):
    return ForwardBatch(*(tensor.to(device) for tensor in batch.tensors), runs)


def close(actual, expected, dtype):
    assert_close(actual.float(), expected.float(), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
