"""Made-up weights that take no memory."""

import torch


def read_on_meta(self, name, spec, own):
    """Stands in for Weights._read. Vectors stay on the host, where loading looks at their values."""
    return torch.zeros(spec.shape, dtype=spec.dtype, device="meta" if len(spec.shape) > 1 else "cpu")[own]
