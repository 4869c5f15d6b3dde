"""A target model alone, with no engine around it."""

from itertools import pairwise
from typing import NamedTuple

import torch

from pdspec.cache.caches import Caches
from pdspec.core.config import ModelSource
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference.search import search_scales
from pdspec.layers.base import Placement
from pdspec.layers.causal_lm import CausalLM
from pdspec.loader import hub
from pdspec.loader.checkpoint import open_weights
from pdspec.loader.modules import check_network, load_network
from pdspec.models.registry import build_model, parse_config
from pdspec.quant.registry import read_format
from pdspec.quant.unquantized import FORMS
from tests.support.tensors import make_forward_batch, make_kv


class LoadedModel(NamedTuple):
    model: CausalLM
    digest: str


def load(folder, kernels=None, dtype=torch.float32, dummy=False, quantization=None, ep_size=1):
    kernels = kernels or NativeKernels(2)
    source = ModelSource(str(folder), dummy=dummy)
    raw = hub.read_config(source)
    model = build_model(parse_config(raw))
    weights = open_weights(source, dtype)
    placement = Placement(kernels.group.rank, dtype, read_format(raw, quantization), ep_size=ep_size)
    placement = check_network(model, weights, placement)
    return LoadedModel(model, load_network(model, weights, kernels, placement, 200))


def logits_in_chunks(model, tokens, dtype=torch.float32, ends=(5, 90, 91)):
    """Through paged KV. By default the second chunk outgrows the first recording, and the third is a decode step."""
    spec = model.cache_specs()[0]
    device = model.kernels.device
    kv_heads = len(model.kernels.group.rank.kv_heads(spec.kv_heads))
    kv = make_kv(kv_heads, model.config.layers, spec.head_dim, dtype, planes=spec.planes)
    forward = Caches(KvCache(kv.data.to(device), kv.page_table.to(device)), model.kernels).bind(model)
    logits = []
    for start, end in pairwise([0, *ends, len(tokens)]):
        batch = make_forward_batch(kv, (1, start, tokens[start:end]))
        (hidden,) = forward(ForwardBatch(*(tensor.to(device) for tensor in batch.tensors)))
        logits.append(model.logits(hidden))
    return torch.cat(logits)


def round_as_at_load(model, quantization):
    """Gives transformers' `model` the weights that --quantization makes of its own."""
    projections, vocabulary = FORMS[quantization]
    for name, parameter in model.named_parameters():
        form = None
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            form = vocabulary
        elif name.endswith(("_proj", "_proj.weight", "_with_mqa.weight")) and "kv_b_proj" not in name:
            form = projections
        if form:
            parameter.copy_(search_scales(parameter.flatten(0, -2), form).dequantize().view_as(parameter))
