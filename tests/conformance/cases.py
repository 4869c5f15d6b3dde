"""The conformance suite's cases. A family, a weight format or a drafter enters the suite by one line of CASES."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from pdspec.core.config import (
    DraftConfig,
    EngineConfig,
    MemoryConfig,
    ModelSource,
    SchedulerConfig,
    SpeculationConfig,
    TreeShape,
)
from pdspec.core.request import Request, Sampling
from tests.support import blocks, formats, heads, mtp, networks, vision
from tests.support.checkpoints import random_model, save
from tests.support.client import random_prompt
from tests.support.pictures import noise

# Nothing here fills a vector register or a tile, and two ranks share the heads and the MLP unevenly.
SIZES = {
    "hidden_size": 54,
    "intermediate_size": 101,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 18,
    "max_position_embeddings": 128,
}
HEAD_LAYER = heads.LAYER | {"hidden_size": SIZES["hidden_size"], "num_attention_heads": 6, "num_key_value_heads": 1}
TREE = TreeShape(steps=3, topk=2, nodes=8)
PAGE_SIZE = 4


def standalone(case, folder):
    """The target with noise in its weights, so that it is often right."""
    return save(folder, case.oracle(noise=0.08), torch.float32)


def first_layer(case, folder):
    """A draft so small that the target's windows still free their pages. It is accepted at high temperatures."""
    model = case.oracle()
    model.model.layers = model.model.layers[:1]
    model.config.num_hidden_layers = 1
    if getattr(model.config, "layer_types", None):
        model.config.layer_types = model.config.layer_types[:1]
    return save(folder, model, torch.float32)


def eagle(case, folder):
    """A random head. It is accepted at high temperatures, where the noise that it shares with the target decides."""
    return heads.save_head(folder, HEAD_LAYER, heads.random_tensors(HEAD_LAYER, "layers.0", third=False))


def eagle3(case, folder):
    config = HEAD_LAYER | {"draft_vocab_size": 231, "eagle_aux_hidden_state_layer_ids": [0, 2, 4], "sliding_window": 6}
    tensors = heads.random_tensors(HEAD_LAYER, "midlayer", True, (), 231, SIZES["hidden_size"])
    return heads.save_head(folder, config, tensors)


def mrope_eagle3(case, folder):
    """As SpecForge writes one for Qwen2.5-VL."""
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    config = HEAD_LAYER | rope | {"eagle_aux_hidden_state_layer_ids": [0, 2, 4]}
    tensors = heads.random_tensors(HEAD_LAYER, "midlayer", True, (), None, SIZES["hidden_size"])
    return heads.save_head(folder, config, tensors)


def block(layout, layers=(), **options):
    """A random block drafter. It is accepted as a random head is."""

    def write(case, folder):
        own = HEAD_LAYER | {"model_type": "qwen3", "num_hidden_layers": 2} | dict(layers)
        return blocks.write(folder, blocks.config_of(layout, own, entering=(2, 0), **options))

    return write


OWN_MTP = "in the target's checkpoint"  # this and the next are in place of a function that writes a draft
EXPORTED_MTP = "in a checkpoint of its own"


@dataclass(frozen=True)
class Case:
    model_type: str
    options: dict = field(default_factory=dict)  # for transformers' config
    write_draft: Callable | str = standalone
    write_target: Callable = save  # a weight format's writer also rounds the model's weights to what it stored
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    renamed: str | None = None  # the model_type of a family that transformers knows under another
    tower: str | None = None  # the model_type of the multimodal family that has this one as its language model

    @property
    def has_experts(self):
        return "num_experts_per_tok" in self.options

    @property
    def is_hybrid(self):
        return "linear_num_key_heads" in self.options

    @property
    def has_quantised_weights(self):
        return self.write_target is not save or bool(self.quantization)

    @property
    def rounds(self):
        """Whether activations or KV are rounded to eight bits. Engines then run in bf16, as float32 rounds fewer."""
        return self.has_quantised_weights or self.kv_cache_dtype != "auto"

    def oracle(self, noise=0.0):
        return random_model(self.model_type, noise, **SIZES | copy.deepcopy(self.options))


LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
BIASES = {"attention_bias": True, "mlp_bias": True}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 2.5}
MOSTLY_SLIDING = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"],
}
GEMMA = MOSTLY_SLIDING | {"query_pre_attn_scalar": 40, "tie_word_embeddings": False}
SLIDING_BLOCKS = {"sliding_window": 6, "layer_types": ["sliding_attention"] * 2}
WIDE_DFLASH2 = blocks.DFLASH2 | {"selector_top_k": 240}  # or the tokens that the noise picks would be no candidates
RECURRENT_DSPARK = blocks.DSPARK | {"markov_head_type": "rnn"}
# Each of two or three ranks has whole groups of 64, while the last group of the hidden size is partial.
WHOLE_GROUPS = {"intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 2}
KV_SCALES = {
    f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale + layer / 100)
    for layer in range(2)
    for name, scale in (("k_proj.k_scale", 0.03), ("v_proj.v_scale", 0.07))
}

# Six experts, which two or three ranks share evenly, and four do not.
EXPERTS = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
WINDOWS = {"sliding_window": 9, "num_hidden_layers": 4}  # in every other layer
QWEN_MOE = EXPERTS | {"num_experts": 6}
QWEN2_MOE = QWEN_MOE | {"shared_expert_intermediate_size": 45, "use_sliding_window": True} | WINDOWS
UNIFORM_MOE = {"num_hidden_layers": 2, "num_experts_per_tok": 3, "num_local_experts": 7, "intermediate_size": 37}
GPT_OSS = UNIFORM_MOE | WINDOWS | {"rope_parameters": YARN | {"truncate": False}}
GROUPED = EXPERTS | {
    "num_experts_per_tok": 3,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
GLM = GROUPED | {"attention_bias": True, "use_qk_norm": True, "head_dim": 20}
LATENT = GROUPED | {
    "num_key_value_heads": 6,
    "q_lora_rank": 29,
    "kv_lora_rank": 38,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 10,
    "v_head_dim": 11,
    "head_dim": 10,  # transformers takes it for the size that RoPE rotates
    "rope_parameters": YARN | {"mscale": 1.2, "mscale_all_dim": 0.7},
}
DEEPSEEK_V2 = LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
KIMI = LATENT | {"n_group": 1, "topk_group": 1, "rope_interleave": False, "attention_bias": True}
# An expert has five groups of 32, which no number of ranks shares evenly.
BLOCKS = formats.SIZES | {"moe_intermediate_size": 160}
UNIFORM_BLOCKS = formats.SIZES | {"intermediate_size": 160}
LATENT_BLOCKS = BLOCKS | {
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "head_dim": 8,
}
LATENT_SCALES = {f"model.layers.{layer}.self_attn.kv_scale": torch.tensor(0.03 + layer / 100) for layer in range(2)}

MOE_CASES = {
    "qwen2-moe": Case("qwen2_moe", QWEN2_MOE, first_layer),
    "qwen3-moe": Case("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "mixtral": Case("mixtral", UNIFORM_MOE),
    "granite-moe": Case("granitemoe", UNIFORM_MOE | GRANITE, eagle),
    "glm4-moe": Case("glm4_moe", GLM, OWN_MTP),
    "gpt-oss": Case("gpt_oss", GPT_OSS, first_layer),
    "deepseek-v2": Case("deepseek_v2", DEEPSEEK_V2, eagle),
    "deepseek-v3": Case("deepseek_v3", LATENT, OWN_MTP),
    "kimi-k2": Case("deepseek_v3", KIMI, EXPORTED_MTP, renamed="kimi_k2"),
}
QUANTISED_MOE_CASES = {
    "qwen2-moe-gptq": Case(
        "qwen2_moe", QWEN_MOE | BLOCKS | {"shared_expert_intermediate_size": 160}, write_target=formats.writer("gptq")
    ),
    "qwen3-moe-fp8": Case("qwen3_moe", QWEN_MOE | BLOCKS, write_target=formats.writer("fp8-blocks")),
    "mixtral-awq": Case("mixtral", UNIFORM_MOE | UNIFORM_BLOCKS, write_target=formats.writer("awq")),
    "granite-moe-int4": Case("granitemoe", UNIFORM_MOE | GRANITE | UNIFORM_BLOCKS, quantization="int4"),
    "glm4-moe-nvfp4": Case("glm4_moe", GLM | BLOCKS, OWN_MTP, formats.writer("nvfp4")),
    "gpt-oss-mxfp4": Case("gpt_oss", GPT_OSS | UNIFORM_BLOCKS | WINDOWS, first_layer, formats.write_gpt_oss),
    "deepseek-v2-int4": Case("deepseek_v2", LATENT | LATENT_BLOCKS, quantization="int4"),
    "deepseek-v3-fp8": Case(
        "deepseek_v3",
        LATENT | LATENT_BLOCKS,
        OWN_MTP,
        formats.writer("fp8-blocks", LATENT_SCALES),
        kv_cache_dtype="fp8_e4m3",
    ),
    "kimi-k2-w4a16": Case(
        "deepseek_v3", KIMI | LATENT_BLOCKS, write_target=formats.writer("w4a16-ordered"), renamed="kimi_k2"
    ),
}

# Five key heads, which two, three and four ranks share unevenly, and in other places than the three KV heads.
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 9,
    "head_dim": 24,
}
HYBRID_MOE = HYBRID | QWEN_MOE | {"shared_expert_intermediate_size": 45, "num_hidden_layers": 4}
# A key head's values are one group of 32, and AWQ packs outputs in eights.
HYBRID_BLOCKS = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
HYBRID_MOE_BLOCKS = HYBRID_MOE | BLOCKS | HYBRID_BLOCKS | {"shared_expert_intermediate_size": 160}
HYBRID_CASES = {
    "qwen3-next": Case("qwen3_next", HYBRID_MOE | {"mlp_only_layers": [2]}, OWN_MTP),
    "qwen3.5": Case("qwen3_5_text", HYBRID | {"linear_num_value_heads": 5, "attention_bias": True}, OWN_MTP),
    "qwen3.5-moe": Case("qwen3_5_moe_text", HYBRID_MOE | {"linear_conv_kernel_dim": 3}, block("z-lab")),
    "qwen3-next-fp8": Case(
        "qwen3_next", HYBRID_MOE_BLOCKS, OWN_MTP, formats.writer("fp8-blocks"), kv_cache_dtype="fp8_e4m3"
    ),
    "qwen3.5-awq": Case("qwen3_5_text", HYBRID | formats.SIZES | HYBRID_BLOCKS, OWN_MTP, formats.writer("awq")),
}

ROOMY = {"max_position_embeddings": 512}  # Idefics3 spells its tiles' names a byte at a time here
VISION_CASES = {
    "idefics3": Case("llama", ROOMY | {"num_hidden_layers": 2}, eagle, tower="idefics3"),
    "qwen2.5-vl": Case("qwen2", {"num_attention_heads": 3, "num_key_value_heads": 1}, mrope_eagle3, tower="qwen2_5_vl"),
    "qwen3-vl": Case("qwen3", {"rope_parameters": YARN}, tower="qwen3_vl"),
    "qwen3-vl-moe": Case("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}, block("z-lab"), tower="qwen3_vl_moe"),
    "qwen3-vl-fp8": Case("qwen3", formats.SIZES, write_target=formats.writer("fp8-blocks"), tower="qwen3_vl"),
    "qwen3.5-vl": Case("qwen3_5_text", HYBRID | {"partial_rotary_factor": 0.5}, OWN_MTP, tower="qwen3_5"),
}

CASES = {
    "llama": Case("llama", BIASES | {"rope_parameters": LLAMA3}),
    "mistral": Case("mistral", {"sliding_window": 13}, first_layer),
    "qwen2": Case("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 2}, first_layer),
    "mimo": Case("qwen2", {"num_hidden_layers": 2}, OWN_MTP, renamed="mimo"),
    "qwen3": Case("qwen3", {"rope_parameters": YARN}),
    "smollm3": Case("smollm3", {"no_rope_layer_interval": 2, "tie_word_embeddings": False}),
    "granite": Case("granite", GRANITE | BIASES),
    "gemma3": Case("gemma3_text", GEMMA, first_layer),
    "ministral": Case("ministral", MOSTLY_SLIDING, first_layer),
    "eagle": Case("granite", GRANITE | {"tie_word_embeddings": True}, eagle),
    "eagle3": Case("gemma3_text", GEMMA | {"tie_word_embeddings": True}, eagle3),
    "dflash": Case("ministral", MOSTLY_SLIDING, block("z-lab", SLIDING_BLOCKS)),
    "dflash2": Case("qwen3", {"num_hidden_layers": 2}, block("z-lab", **WIDE_DFLASH2)),
    "dspark": Case("qwen3_moe", QWEN_MOE, block("speculators", draft_vocab_size=231, **RECURRENT_DSPARK)),
    "int4": Case("llama", WHOLE_GROUPS | {"num_hidden_layers": 4}, eagle3, quantization="int4"),
    "int8": Case("llama", WHOLE_GROUPS | BIASES | {"tie_word_embeddings": True}, eagle, quantization="int8"),
    "awq": Case("qwen2", formats.SIZES, write_target=formats.writer("awq")),
    "gptq": Case("llama", formats.SIZES, write_target=formats.writer("gptq")),
    "fp8": Case("qwen3", formats.SIZES, write_target=formats.writer("fp8-blocks")),
    "compressed-tensors": Case("llama", formats.SIZES, write_target=formats.writer("w8a8-mxfp4")),
    "modelopt": Case(
        "llama", formats.SIZES, write_target=formats.writer("nvfp4", KV_SCALES), kv_cache_dtype="fp8_e4m3"
    ),
    "fp8-kv": Case("ministral", MOSTLY_SLIDING, first_layer, kv_cache_dtype="fp8_e4m3"),
    **MOE_CASES,
    **QUANTISED_MOE_CASES,
    **HYBRID_CASES,
    **VISION_CASES,
}


def _requests():
    """Greedy, warm and hot. Every other prompt starts with the same five pages, and most outgrow any window."""
    shared = random_prompt(5 * PAGE_SIZE + 1)
    requests = []
    for index, length in enumerate([1, 3, 16, 18, 45, 7]):
        prompt = tuple(shared * (index % 2) + random_prompt(length, index))
        sampling = Sampling(26, temperature=(0.0, 1.0, 100.0)[index % 3], seed=index)
        requests.append(Request(prompt, len(prompt), sampling))
    return requests


REQUESTS = _requests()


@functools.cache
def _requests_with_images(folder):
    """Two have only text. Two others have one picture, and a third has another of that size, after the same tokens."""
    wide, other, tall, small = noise(20, 12), noise(20, 12, seed=1), noise(8, 28), noise(4, 4)
    opening = random_prompt(5)
    prompts = {
        1: [opening, wide, random_prompt(3)],
        2: [opening, other, random_prompt(3)],
        3: [tall, random_prompt(2), small, random_prompt(1), wide, random_prompt(6)],
        4: [opening, wide, random_prompt(9), tall],
    }
    make = vision.Prompts(folder).request
    return [make(prompts[index], each.sampling) if index in prompts else each for index, each in enumerate(REQUESTS)]


@dataclass(frozen=True)
class Written:
    """A case's checkpoints."""

    case: Case
    oracle: torch.nn.Module
    target: str
    draft: str
    mtp_oracle: mtp.Oracle | None = None

    @property
    def requests(self):
        return _requests_with_images(self.target) if self.case.tower else REQUESTS

    @property
    def algorithm(self):
        """None where the draft's tensors say it."""
        return "MTP" if self.draft == self.target else None

    @property
    def draft_flags(self):
        algorithm = f" --speculative-algorithm {self.algorithm}" if self.algorithm else ""
        return f"--speculative-draft-model-path {self.draft}{algorithm}"

    @property
    def flags(self):
        """Those that `config` stands for, apart from the scheduler's and the draft's."""
        config = self.config()
        flags = f"--dtype {config.dtype} --kv-cache-dtype {config.kv_cache_dtype}"
        return f"{flags} --quantization {self.case.quantization or 'unquant'}"

    def load(self, kernels, dtype=torch.float32, ep_size=1):
        return networks.load(self.target, kernels, dtype, quantization=self.case.quantization, ep_size=ep_size).model

    def config(self, tree=False, pool_tokens=1024, **scheduler):
        draft = DraftConfig(self.algorithm, ModelSource(self.draft), TREE) if tree else None
        return EngineConfig(
            ModelSource(self.target, quantization=self.case.quantization),
            dtype="bfloat16" if self.case.rounds else "float32",
            kv_cache_dtype=self.case.kv_cache_dtype,
            speculation=SpeculationConfig(draft, adaptive=False),
            scheduler=dataclasses.replace(SchedulerConfig(PAGE_SIZE, max_running=8), **scheduler),
            memory=MemoryConfig(max_tokens=pool_tokens),
        )


@functools.cache
def write(name, root: Path):
    return write_case(CASES[name], root / name)


def write_case(case, folder: Path):
    written = _write_text_case(case, folder)
    if not case.tower:
        return written
    oracle = vision.with_tower(written.oracle, case.tower)
    vision.add_tower(written.target, oracle)
    return dataclasses.replace(written, oracle=oracle)


def _write_text_case(case, folder):
    oracle = case.oracle()
    if case.quantization:
        for parameter in oracle.parameters():
            parameter.copy_(parameter.half().bfloat16())  # so that every --dtype quantises the same numbers
    target = case.write_target(folder / "target", oracle, torch.float32)
    if case.renamed:
        formats.change_config(target, model_type=case.renamed)
    if case.quantization:
        networks.round_as_at_load(oracle, case.quantization)
    if callable(case.write_draft):
        return Written(case, oracle, target, case.write_draft(case, folder / "draft"))
    mtp_oracle = mtp.random_oracle(oracle)
    mtp.add_layer(target, mtp_oracle, case.write_target)
    draft = mtp.export(target, folder / "draft") if case.write_draft == EXPORTED_MTP else target
    return Written(case, oracle, target, draft, mtp_oracle)
