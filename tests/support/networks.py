"""A target model alone, with no engine around it."""

import re
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import torch

from pdspec.cache.caches import Caches
from pdspec.cache.grouping import one_table
from pdspec.cache.recurrent import HybridCaches
from pdspec.core.config import ModelSource
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference.search import search_scales
from pdspec.layers.base import Placement
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.delta_net import GatedDeltaNet
from pdspec.loader import hub
from pdspec.loader.checkpoint import open_weights
from pdspec.loader.modules import check_network, load_network
from pdspec.models.registry import build_model, parse_config
from pdspec.quant.registry import read_format
from pdspec.quant.unquantized import FORMS
from tests.support.tensors import make_forward_batch, make_kv, make_states


class LoadedModel(NamedTuple):
    model: CausalLM
    digest: str


def load(folder, kernels=None, dtype=torch.float32, dummy=False, quantization=None, ep_size=1, positions=200):
    kernels = kernels or NativeKernels(2)
    source = ModelSource(str(folder), dummy=dummy)
    raw = hub.read_config(source)
    model = build_model(parse_config(raw))
    weights = open_weights(source, dtype)
    placement = Placement(kernels.group.rank, dtype, read_format(raw, quantization), ep_size=ep_size)
    placement = check_network(model, weights, placement)
    return LoadedModel(model, load_network(model, weights, kernels, placement, positions))


def logits_in_chunks(model, tokens, dtype=torch.float32, ends=(5, 90, 91)):
    """Through paged KV. By default the second chunk outgrows the first recording, and the third is a decode step."""
    spec = model.kv_specs()[0]
    device = model.kernels.device
    kv_heads = len(model.kernels.group.rank.kv_heads(spec.kv_heads))
    pages_each = max(40, len(tokens) // 4 + 1)
    kv = make_kv(kv_heads, len(model.kv_specs()), spec.head_dim, dtype, pages_each=pages_each, planes=spec.planes)
    forward = _caches(model, KvCache(kv.data.to(device), kv.page_table.to(device))).bind(model)
    logits = []
    for start, end in pairwise([0, *ends, len(tokens)]):
        batch = make_forward_batch(kv, (1, start, tokens[start:end]))
        (hidden,) = forward(ForwardBatch(*(tensor.to(device) for tensor in batch.tensors)))
        logits.append(model.logits(hidden))
    return torch.cat(logits)


def _caches(model, kv):
    kernels = model.kernels
    if not (delta_net := model.config.delta_net):
        return Caches(kv, kernels)
    heads = len(kernels.group.rank.share(delta_net.key_heads))
    cache = make_states(delta_net, heads, nodes=1, device=kernels.device)
    weights = [module.weights for module in model.modules() if isinstance(module, GatedDeltaNet)]
    tables = one_table(len(model.kv_specs()), kv.page_size)
    return HybridCaches(kv.data, tables, SimpleNamespace(page_tables=[kv.page_table]), kernels, cache, weights)


def round_as_at_load(model, quantization):
    """Gives transformers' `model` the weights that --quantization makes of its own."""
    projections, vocabulary = FORMS[quantization]
    for name, parameter in model.named_parameters():
        form = None
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            form = vocabulary
        elif (
            re.search(r"(_proj(\.weight)?|(_with_mqa|_proj_qkvz?|_proj_z)\.weight)$", name) and "kv_b_proj" not in name
        ):
            form = projections
        if form:
            parameter.copy_(search_scales(parameter.flatten(0, -2), form).dequantize().view_as(parameter))
