"""Gives a small text model a vision tower, and asks transformers what such a model makes of a prompt."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from pdspec.core.images import Image, ImageFile
from pdspec.core.pictures import open_picture
from pdspec.core.request import Request
from tests.support import checkpoints
from tests.support.pictures import saved

PLACEHOLDER = 258
# It shows the parts of every turn, as Qwen2.5-VL's does.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '[PLACEHOLDER]' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)

# A token is a square of 4 pixels a side.
_QWEN = {"depth": 3, "hidden_size": 24, "intermediate_size": 19, "num_heads": 2, "patch_size": 2}
_QWEN3 = _QWEN | {"num_position_embeddings": 25}
_QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 2,
    "min_pixels": 16,
    "max_pixels": 4096,
}
_IDEFICS = {"hidden_size": 24, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 2}
_IDEFICS_PROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 16},
    "max_image_size": {"longest_edge": 8},
}
TOWERS = {
    "idefics3": _IDEFICS | {"image_size": 8, "patch_size": 2},
    "qwen2_5_vl": _QWEN | {"window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_vl": _QWEN3 | {"deepstack_visual_indexes": [0, 2]},
    "qwen3_vl_moe": _QWEN3 | {"deepstack_visual_indexes": [1]},
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
}


def mrope_section(config):
    pairs = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)) // 2
    return [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def with_tower(text, family):
    """transformers' model of `family`, with the weights of `text` and a random tower."""
    settings = {key: value for key, value in text.config.to_dict().items() if key != "architectures"}
    vision = TOWERS[family]
    if family != "idefics3":
        del settings["model_type"]
        settings["rope_parameters"] = settings["rope_parameters"] | {"mrope_section": mrope_section(text.config)}
        vision = vision | {"out_hidden_size": text.config.hidden_size}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=settings,
        vision_config=copy.deepcopy(vision),
        image_token_id=PLACEHOLDER,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager", dtype=torch.float32
    )
    model.eval().requires_grad_(False)
    values = torch.Generator().manual_seed(3)
    for name, parameter in model.named_parameters():
        scale = 0.2 if parameter.ndim == 1 else 1.2 * parameter[0].numel() ** -0.5
        parameter.copy_(torch.randn(parameter.shape, generator=values) * scale + ("norm" in name or "ln_q" in name))
    language_model(model).load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


def language_model(model):
    return model.model.text_model if model.config.model_type == "idefics3" else model.model.language_model


def add_tower(folder, model):
    """Makes the text checkpoint in `folder`, in whatever format, into that of `model`."""
    own = "model.text_model." if model.config.model_type == "idefics3" else "model.language_model."
    file = Path(folder, "model.safetensors")
    tensors = {name.replace("model.", own, 1): tensor.clone() for name, tensor in load_file(file).items()}
    tensors |= {name: tensor for name, tensor in model.state_dict().items() if not name.startswith((own, "lm_head"))}
    save_file(tensors, file)

    text = json.loads(Path(folder, "config.json").read_text())
    config = json.loads(model.config.to_json_string(use_diff=False))
    config["architectures"] = [type(model).__name__]
    config["quantization_config"] = text.get("quantization_config")
    config["text_config"]["mtp_num_hidden_layers"] = text.get("mtp_num_hidden_layers")
    Path(folder, "config.json").write_text(json.dumps(config))
    save_processor(folder, model.config.model_type)


def save_processor(folder, family):
    is_idefics = family == "idefics3"
    settings = _IDEFICS_PROCESSOR if is_idefics else _QWEN_PROCESSOR
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    placeholder = "<image>" if is_idefics else "<|image_pad|>"
    tokenizer = checkpoints.byte_tokenizer(["</s>", "<fake_token_around_image>", placeholder])
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)


class Prompts:
    """Makes prompts with transformers' processors, so that nothing of ours decides what the oracle sees."""

    def __init__(self, folder):
        self._is_idefics = json.loads(Path(folder, "config.json").read_text())["model_type"] == "idefics3"
        kind = transformers.Idefics3ImageProcessorPil if self._is_idefics else transformers.Qwen2VLImageProcessorPil
        self._processor = kind.from_pretrained(folder)
        self._tokenizer = transformers.TokenizersBackend.from_pretrained(folder)

    def request(self, parts, sampling):
        """Each part is a list of tokens, or a picture."""
        tokens = []
        images = []
        for part in parts:
            if isinstance(part, list):
                tokens += part
                continue
            own, columns = self._layout(part)
            places = [len(tokens) + index for index, token in enumerate(own) if token == PLACEHOLDER]
            file = ImageFile(saved(part))
            images.append(Image(file.key(""), places[0], places[-1] + 1, columns, file))
            tokens += own
        return Request(tuple(tokens), len(tokens), sampling, images=tuple(images))

    def inputs(self, request):
        """For transformers' model."""
        input_ids = torch.tensor([request.tokens])
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if not request.images:
            return inputs
        pictures = [open_picture(image.file.data) for image in request.images]
        if self._is_idefics:
            return inputs | dict(self._processor([pictures], return_tensors="pt"))
        inputs["mm_token_type_ids"] = (input_ids == PLACEHOLDER).long()
        return inputs | dict(self._processor(pictures, return_tensors="pt"))

    def greedy_tokens(self, model, request, count):
        """From transformers' `model`. No token ends the response."""
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": [-1], "pad_token_id": 0}
        generated = model.generate(**self.inputs(request), **options)
        return tuple(generated[0, request.prompt_len :].tolist())

    def _layout(self, picture):
        if self._is_idefics:
            processor = transformers.Idefics3Processor(self._processor, copy.deepcopy(self._tokenizer), image_seq_len=4)
            return list(processor(text="<image>", images=[picture])["input_ids"][0]), 0
        _, rows, columns = self._processor(picture)["image_grid_thw"][0] // 2
        return [PLACEHOLDER] * int(rows * columns), int(columns)
