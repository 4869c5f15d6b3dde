"""Block drafters that z-lab's package and speculators write, against those libraries' own logits at every depth."""

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import load_file, save_file
from speculators.models import dflash, dflash2, dspark
from torch.testing import assert_close
from transformers import Qwen3Config

from tests.support import blocks
from tests.support.checkpoints import VOCAB, random_model, save
from tests.support.client import random_prompt
from tests.support.naive_eagle import target_hidden_states

PROMPT = random_prompt(19)
BLOCK = 5
ENTERING = [3, 0, 2]
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
SCALED = {"input_embedding_scale": 1.5, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def oracle():
    return random_model(num_hidden_layers=4)


def randomised(model):
    torch.manual_seed(3)
    for name, parameter in model.named_parameters():
        parameter.copy_(blocks.random_tensor(name, parameter.shape))
    return model.eval()


def layer_config(**options):
    return Qwen3Config(**{name: value for name, value in blocks.LAYERS.items() if name != "model_type"} | options)


def chains_of(oracle, tmp_path):
    """At this temperature the shared noise has some draft tokens accepted, so that later steps follow them."""
    target = save(tmp_path / "target", oracle, torch.float32)
    chains = blocks.drafted_chains(target, str(tmp_path / "draft"), PROMPT, 12, temperature=100.0)
    assert len(chains) > 1
    return chains


def with_selector(logits, candidates, scores):
    return torch.full_like(logits, -torch.inf).scatter(-1, candidates, scores)


@pytest.mark.parametrize(
    ("kind", "layers", "options"),
    [
        (DFlashDraftModel, {}, {}),
        (DFlashDraftModel, {"attention_bias": True, "is_causal": True}, SCALED),
        (DFlashDraftModel, MIXED | {"sliding_window": 8}, {}),
        (DFlash2DraftModel, {}, blocks.DFLASH2),
        (DFlash2DraftModel, MIXED | {"sliding_window": 64, "is_causal": False}, blocks.DFLASH2 | SCALED),
    ],
)
def test_z_lab(oracle, tmp_path, kind, layers, options):
    inputs = {"block_size": BLOCK, "mask_token_id": blocks.MASK, "target_layer_ids": [i - 1 for i in ENTERING]}
    draft = randomised(kind(layer_config(dflash_config=inputs | options, num_target_layers=4, **layers)))
    draft.save_pretrained(tmp_path / "draft")
    file = tmp_path / "draft/model.safetensors"  # as published, a codebook has no suffix
    save_file({name.replace("codebook.weight", "codebook"): each for name, each in load_file(file).items()}, file)

    for chain in chains_of(oracle, tmp_path):
        block = torch.tensor([[chain.context[-1]] + [blocks.MASK] * (BLOCK - 1)])
        hidden = draft(
            position_ids=torch.arange(len(chain.context) - 1 + BLOCK)[None],
            noise_embedding=oracle.model.embed_tokens(block) * options.get("input_embedding_scale", 1),
            target_hidden=torch.cat(target_hidden_states(oracle, chain.context[:-1], ENTERING), 1)[None],
        )[0, 1:]
        expected = draft.compute_logits(hidden, oracle.lm_head)
        if kind is DFlash2DraftModel:
            # One row at a time, after our chain's token. Its probabilities give its scores, up to a constant.
            parents = torch.tensor([chain.context[-1], *chain.tokens[:-1]])
            _, candidates, probs = draft.candidate_selector.select(hidden[:, None], expected[:, None], parents, 1.0)
            expected = with_selector(expected, candidates[:, 0], probs[:, 0].log())
            assert_close(chain.logits.log_softmax(1), expected, atol=2e-4, rtol=0)
        else:
            assert_close(chain.logits, expected, atol=2e-4, rtol=0)


DFLASH = dflash.DFlashDraftModel, dflash.DFlashSpeculatorConfig
DFLASH2 = dflash2.DFlash2DraftModel, dflash2.DFlash2SpeculatorConfig
DSPARK = dspark.DSparkDraftModel, dspark.DSparkSpeculatorConfig


@pytest.mark.parametrize(
    ("kind", "layers", "options"),
    [
        (DFLASH, {}, {}),
        (DFLASH, MIXED | {"sliding_window": 64}, {"draft_vocab_size": 200, "sample_from_anchor": True}),
        (DFLASH2, MIXED | {"sliding_window": 8}, blocks.DFLASH2),
        (DSPARK, {}, {"markov_rank": 12, "draft_vocab_size": 200}),
        (DSPARK, {}, {"markov_rank": 12, "markov_head_type": "gated", "confidence_head_with_markov": False}),
        (DSPARK, {}, {"markov_rank": 12, "markov_head_type": "rnn", "sample_from_anchor": True}),
        (DSPARK, {}, {"markov_rank": 12, "sample_from_anchor": False, "enable_confidence_head": False}),
    ],
)
def test_speculators(oracle, tmp_path, kind, layers, options):
    model_class, config_class = kind
    config = config_class(
        transformer_layer_config=layer_config(attn_implementation="eager", **layers),
        block_size=BLOCK,
        mask_token_id=blocks.MASK,
        aux_hidden_state_layer_ids=ENTERING,
        **{"draft_vocab_size": VOCAB} | options,
    )
    draft = randomised(model_class(config))
    draft.embed_tokens.weight.copy_(oracle.model.embed_tokens.weight)
    if draft.use_draft_vocab:
        ids = torch.randperm(VOCAB)[: config.draft_vocab_size].sort().values
        draft.load_vocab_mappings(torch.isin(torch.arange(VOCAB), ids), ids - torch.arange(len(ids)))
    else:
        draft.lm_head.weight.copy_(oracle.lm_head.weight)
    draft.save_pretrained(tmp_path / "draft")

    for chain in chains_of(oracle, tmp_path):
        # Its forward pass is for training: it takes a whole text, and a mask of where a block may start.
        tokens = chain.context + [0] * BLOCK
        is_anchor = torch.arange(len(tokens))[None] == len(chain.context) - 1
        *aux_hidden_states, last = target_hidden_states(oracle, tokens, [*ENTERING, 4])
        inputs = torch.cat(aux_hidden_states, 1)[None], torch.tensor([tokens]), is_anchor, last[None]
        hidden, expected, *_ = draft._backbone_forward(*inputs, torch.zeros(1, len(tokens)).long(), max_anchors=1)
        rows = slice(0 if config.sample_from_anchor else 1, None)
        hidden = hidden[:, rows]
        expected = expected[:, rows]
        parents = torch.tensor([[chain.context[-1], *chain.tokens[:-1]]])
        if kind is DFLASH2:
            expected = with_selector(expected, *draft.candidate_selector.select(expected, hidden, parents))
        if kind is DSPARK:
            expected = expected + draft.markov_head.block_bias(prev_token_ids=parents, hidden_states=hidden)
        if kind is DSPARK and draft.confidence_head:
            features = [hidden, draft.markov_head.prev_embeddings(parents)][: 1 + config.confidence_head_with_markov]
            assert_close(chain.confidences, draft.confidence_head(torch.cat(features, -1))[0], atol=2e-4, rtol=0)
        assert_close(chain.logits, expected[0], atol=2e-4, rtol=0)
