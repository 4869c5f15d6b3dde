"""Small random checkpoints, written by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 256
VOCAB = 259
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}<s>assistant:"

transformers.utils.logging.disable_progress_bar()


def random_model(family="llama", noise=0.0, seed=0, **overrides):
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "bos_token_id": EOS + 1,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    # The other ways to run experts need aligned sizes.
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    values = torch.Generator().manual_seed(seed)
    jitter = torch.Generator().manual_seed(seed + 1)
    corrections = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for name, parameter in [*model.named_parameters(), *corrections]:
        # Large enough that attention, and so every slot of KV, changes the output.
        scale = 0.2 if parameter.ndim == 1 else 1.0 if "embed" in name else 1.2 * parameter.shape[-1] ** -0.5
        if name.endswith(("sinks", "gate_up_proj_bias")):
            scale = 4.0  # so that some sinks take most of the weight, and some gates are clamped
        if family == "gpt_oss" and name.endswith("down_proj"):
            scale /= 20  # which makes up for that
        sample = torch.randn(parameter.shape, generator=values) + noise * torch.randn(parameter.shape, generator=jitter)
        parameter.copy_(sample * scale + ("norm" in name))
        if name.endswith("A_log"):  # some heads remember for hundreds of tokens, so that an old error still shows
            parameter.copy_(torch.linspace(-5, 1, len(parameter)) + parameter)
        if hasattr(config, "linear_conv_kernel_dim") and "norm" in name and "linear_attn" not in name:
            parameter.sub_(1)  # it multiplies by 1 + weight
    return model


def save(folder, model, dtype=torch.bfloat16, **options):
    model.to(dtype).save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def byte_tokenizer(special_tokens=("</s>", "<s>", "<pad>")):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE)
