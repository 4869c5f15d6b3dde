"""Quantised checkpoints, written from the formats' descriptions and with none of pdspec's code.

tests/formats has the same formats from their own libraries. A packer takes one module's weight, and returns its tensors
and the weight that they stand for.
"""

import functools
import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 32
PROJECTION = re.compile(r"(.*(_proj|_proj_with_mqa|_proj_qkvz?|_proj_z|\.w[123]|put_linear))\.weight")


def write(folder, model, dtype, settings, pack, extras=None):
    """Leaves `model` with the weights that were stored. `pack` also takes the module's name."""
    save(folder, model, dtype)
    changes = dict(extras or {})
    stored = {}
    for name, weight in load_file(Path(folder, "model.safetensors")).items():
        if match := PROJECTION.fullmatch(name):
            tensors, stored[name] = pack_each(pack, match[1], weight.float())
            changes |= {name: None} | {f"{match[1]}.{key}": tensor for key, tensor in tensors.items()}
    return finish(folder, model, stored, changes, settings)


def write_gpt_oss(folder, model, dtype=torch.float32):
    """Only the experts, which are stored transposed while they are plain."""
    save(folder, model, dtype)
    changes = {}
    stored = {}
    for name, weight in load_file(Path(folder, "model.safetensors")).items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors, rounded = pack_each(pack_mxfp4, name, weight.float().mT)
            stored[name] = rounded.mT
            blocks = tensors["weight_packed"].unflatten(2, (-1, 16))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": tensors["weight_scale"]}
    return finish(folder, model, stored, changes, {"quant_method": "mxfp4"})


def pack_each(pack, name, weight):
    """A matrix, or a stack of experts' matrices."""
    if weight.ndim == 2:
        return pack(name, weight)
    tensors, stored = zip(*(pack(name, matrix) for matrix in weight), strict=True)
    return {key: torch.stack([each[key] for each in tensors]) for key in tensors[0]}, torch.stack(stored)


def finish(folder, model, stored, changes, settings):
    """transformers reads the `stored` weights back, as its names for experts differ from the file's."""
    change_tensors(folder, stored)
    model.load_state_dict(type(model).from_pretrained(folder, dtype=torch.float32).state_dict())
    change_tensors(folder, changes)
    change_config(folder, quantization_config=settings)
    return str(folder)


def change_tensors(folder, changes):
    """None removes a tensor."""
    file = Path(folder, "model.safetensors")
    tensors = load_file(file) | changes
    save_file({name: each.clone().contiguous() for name, each in tensors.items() if each is not None}, file)


def change_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def words(fields, bits):
    """int32 words along the last dimension, lowest bits first."""
    fields = fields.long().unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def round_to_integers(weight, bits, groups, symmetric=False):
    """Unsigned codes, scales and zeros by group, and the weight that they stand for. `groups` has each input's."""
    members = torch.stack([weight[:, groups == group] for group in range(int(groups.max()) + 1)], 1)
    top = 2**bits - 1
    high = members.abs().amax(2) if symmetric else members.amax(2).clamp(min=0)
    low = -high if symmetric else members.amin(2).clamp(max=0)
    scales = ((high - low) / top).half()
    zeros = torch.full_like(high, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def round_to_fp4(weight, scales):
    """Two codes to a byte, and the weight that they stand for."""
    scales = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight / scales)[..., None] - E2M1).abs().argmin(2)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes] * scales


def in_order(weight):
    return torch.arange(weight.shape[1]) // GROUP


def shuffled(weight):
    """An activation order. Modules with the same input share it."""
    return in_order(weight)[torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))]


def pack_awq(name, weight):
    codes, scales, zeros, stored = round_to_integers(weight, 4, in_order(weight))

    def interleaved(fields):
        return words(fields.T.unflatten(1, (-1, 8))[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, stored


def pack_gptq(name, weight, bits=8, order=shuffled, symmetric=False):
    """Version 1."""
    groups = order(weight)
    codes, scales, zeros, stored = round_to_integers(weight, bits, groups, symmetric)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words((zeros.T - 1) % 2**bits, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups.int()}, stored


def pack_ordered_w4a16(name, weight):
    groups = shuffled(weight)
    codes, scales, zeros, stored = round_to_integers(weight, 4, groups)
    tensors = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.T, 4).T, "weight_scale": scales}
    return tensors | {"weight_g_idx": groups.int(), "weight_shape": torch.tensor(weight.shape)}, stored


def pack_fp8_blocks(name, weight, height=40, width=GROUP):
    """The last blocks of a column may be partial."""
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = largest / 448
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(FP8)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def pack_fp8_tensor(name, weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(FP8)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def pack_fp8_channels(name, weight):
    scales = weight.abs().amax(1) / 448
    codes = (weight / scales[:, None]).to(FP8)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales[:, None]


def pack_w8a8(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    codes = (weight / scales).round()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def pack_mxfp4(name, weight):
    exponents = (weight.abs().unflatten(1, (-1, 32)).amax(2) / 6).log2().ceil()
    codes, stored = round_to_fp4(weight, 2**exponents)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, stored


def pack_nvfp4(name, weight):
    overall = weight.abs().max() / 6 / 448
    scales = (weight.abs().unflatten(1, (-1, 16)).amax(2) / 6 / overall).to(FP8)
    codes, stored = round_to_fp4(weight, scales.float() * overall)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}, stored


def pack_by_layer_kind(name, weight):
    return pack_w8a8(name, weight) if "self_attn" in name else pack_mxfp4(name, weight)


def compressed(stored_format, *groups):
    config_groups = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": stored_format, "config_groups": config_groups}


W8A8 = {
    "targets": ["re:.*self_attn"],
    "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "input_activations": {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True},
}
MXFP4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}}
ORDERED_W4A16 = {
    "targets": ["Linear"],
    "weights": {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": GROUP, "actorder": "group"},
}
GPTQ = {"quant_method": "gptq", "group_size": GROUP}
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, pack_awq),
    "gptq": (GPTQ | {"bits": 8, "sym": False, "desc_act": True}, pack_gptq),
    "gptq-symmetric": (GPTQ | {"bits": 4}, functools.partial(pack_gptq, bits=4, order=in_order, symmetric=True)),
    "fp8-blocks": ({"quant_method": "fp8", "weight_block_size": [40, GROUP]}, pack_fp8_blocks),
    "fp8-tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, pack_fp8_tensor),
    "fp8-channels": ({"quant_method": "fp8"}, pack_fp8_channels),
    "w8a8-mxfp4": (compressed("mixed-precision", W8A8, MXFP4), pack_by_layer_kind),
    "w4a16-ordered": (compressed("pack-quantized", ORDERED_W4A16), pack_ordered_w4a16),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, pack_nvfp4),
}
# Each of two or three ranks has whole groups of 32.
SIZES = {"hidden_size": 96, "intermediate_size": 192, "head_dim": 32, "num_hidden_layers": 2}


def writer(name, extras=None):
    """In place of checkpoints.save."""
    settings, pack = FORMATS[name]
    return lambda folder, model, dtype=torch.float32: write(folder, model, dtype, settings, pack, extras)
