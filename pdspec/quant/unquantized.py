"""Matrices that are stored in 16 or 32 bits, and `--quantization`, which rounds them as they are loaded."""

from dataclasses import dataclass

from torch import Tensor

from pdspec.kernels.quantized import Form
from pdspec.kernels.reference.search import SCALE_DTYPE
from pdspec.quant.interface import Checkpoint, Module, Shard, StoredTensor, as_slice

# Raise it with any change to the forms below, or to the search for scales. Workers that differ in it are not paired.
VERSION = 1

_INT8 = Form("int8", 64, SCALE_DTYPE, activations="int8")
_INT4 = Form("int4", 32, SCALE_DTYPE, activations="int8")
_FP8 = Form("fp8", 128, SCALE_DTYPE, activations="fp8")

# For each value of the flag: the form of projections, and that of the embedding and the LM head. An error in the head
# goes straight into the logits, so it keeps at least eight bits.
FORMS: dict[str, tuple[Form | None, Form | None]] = {
    "int8": (_INT8, _INT8),
    "int4": (_INT4, _INT8),
    "fp8": (_FP8, None),
}


@dataclass(frozen=True)
class Plain:
    rounded_to: Form | None = None

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        return {f"{shard.name}.weight": StoredTensor((shard.outputs, shard.inputs))}

    def form(self, shard: Shard) -> Form | None:
        return self.rounded_to

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Tensor:
        own = (as_slice(shard.own_outputs), as_slice(shard.own_inputs))
        return checkpoint.take(f"{shard.name}.weight", shard.outputs, shard.inputs, own=own)


class Unquantized:
    names = tuple(FORMS)

    def __init__(self, quantization: str | None = None) -> None:
        self._projections, self._vocabulary = FORMS.get(quantization or "", (None, None))
        self.forms = [form for form in (self._projections, self._vocabulary) if form]

    def scheme(self, module: Module) -> Plain:
        forms = {"projection": self._projections, "vocabulary": self._vocabulary}
        return Plain(forms.get(module.role))
