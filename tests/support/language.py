"""A toy language that a small target learns in seconds: each letter follows, by a fixed table, from the two before.

A draft is given the newest letter, and can see the one before it only through the target's hidden states.
"""

import json
import random
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import checkpoints

LETTERS = "abcdefghijklmnop"
FIRST_ID = ord("a") - ord("!")
TABLE = torch.stack([torch.randperm(16, generator=torch.Generator().manual_seed(row)) for row in range(16)])


def prompts(count, seed, longest=12):
    """Of six letters or more, as the target is often wrong in its first few positions."""
    generator = random.Random(seed)
    starts = torch.tensor([[generator.randrange(16) for _ in range(2)] for _ in range(count)])
    texts = _continue(starts, longest).tolist()
    return ["".join(LETTERS[i] for i in text[: generator.randint(6, longest)]) for text in texts]


def ids_of(text):
    return [FIRST_ID + LETTERS.index(letter) for letter in text]


def texts(count, length):
    """Token ids, [count, length]."""
    return _continue(torch.randint(16, (count, 2)), length) + FIRST_ID


def _continue(text, length):
    while text.shape[1] < length:
        text = torch.cat([text, TABLE[text[:, -1], text[:, -2], None]], 1)
    return text


def train_target(folder):
    torch.manual_seed(0)
    config = checkpoints.random_model(num_hidden_layers=4, intermediate_size=192).config
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.98))
    steps = 400
    for step in range(steps):
        batch_size, length = (16, 16) if step % 4 else (6, 64)
        tokens = _continue(torch.randint(16, (batch_size, 2)), length) + FIRST_ID
        optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 20, 1, 3 * (1 - step / steps))
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    checkpoints.save(folder, model)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")


def with_signed_norm(folder, learned):
    """A copy of the target with the same logits, in which the two sides of the final norm are far apart."""
    shutil.copytree(learned, folder)
    weights = load_file(f"{learned}/model.safetensors")
    save_file(flip_norm_signs(weights), folder / "model.safetensors", {"format": "pt"})


def flip_norm_signs(weights):
    signs = torch.randint(2, weights["model.norm.weight"].shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return weights | {name: weights[name] * signs for name in ("model.norm.weight", "lm_head.weight")}


def write_prompts(path, count):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts(count, seed=0)))
    return str(path)
