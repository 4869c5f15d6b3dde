import copy
from types import SimpleNamespace

import pytest
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

from tests.formats.compare import assert_loads_as, projections


@pytest.mark.parametrize("group_size", [32, 128])
def test_autoawq(model, tmp_path, group_size):
    """Its own rounding, packing and config. Its search for activation scales changes no format, and is left out."""
    oracle = copy.deepcopy(model)
    settings = SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    for name, linear in projections(model).items():
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight)
        packed = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T)
        model.set_submodule(name, packed)
        weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size)
        oracle.get_submodule(name).weight.copy_(weight.T)
    model.config.quantization_config = AwqConfig(q_group_size=group_size).to_transformers_dict()
    model.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, oracle)
