"""`pdspec train-draft` from end to end: prompts, responses, vocabulary, fitting, export. Each stage resumes."""

import dataclasses
import gc
import hashlib
import json
import math
import shutil
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from pdspec.core.config import EngineConfig, MemoryConfig
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import resolve_dtype
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import TextAssets
from pdspec.loader import hub
from pdspec.models.registry import parse_config
from pdspec.text.tokenizer import Tokenizer
from pdspec.training.algorithms import Algorithm
from pdspec.training.fit import Fit, Recipe, describe_acceptance
from pdspec.training.prompts import read_prompts
from pdspec.training.responses import ResponseStore, write_responses
from pdspec.training.target import read_target
from pdspec.training.trainable import Setup

_DEFAULT_CONTEXT = 2048
_POOL_TOKENS = 32768
_MOST_HELD_OUT = 64
_VOCAB_COVERAGE = 0.995  # of response tokens; rarer ones would cost time and hardly ever be drafted


@dataclass(frozen=True, slots=True)
class TrainingJob:
    data: Path
    output: Path
    samples: int | None
    max_new_tokens: int
    temperature: float
    vocab_size: int
    epochs: int
    learning_rate: float | None
    batch_tokens: int
    unroll: int | None
    keep_answers: bool
    algorithm: str
    layers: int | None


def train_draft(job: TrainingJob, config: EngineConfig, text: TextAssets) -> list[float]:
    """Returns the held-out acceptance by depth."""
    raw = hub.read_config(config.model)
    target = parse_config(raw)
    dtype = resolve_dtype(raw, config.dtype)
    scratch = job.output / "work"
    if not scratch.exists() and _is_occupied(job.output):
        raise ConfigError(f"--output {job.output} is not an empty folder, and holds no unfinished training")
    context = config.context_length or min(target.max_positions, _DEFAULT_CONTEXT)
    context = min(context, config.memory.max_tokens or context)
    config = _for_generation(config, context)
    algorithm = Algorithm.choose(job.algorithm, job.unroll, job.layers, target.layers)
    aux_layers = algorithm.aux_layers

    count, store = _gather_responses(job, config, text, aux_layers, scratch)
    torch.set_num_threads(config.threads)
    lengths, token_counts, scale = _measure_responses(store, count, target.vocab_size)
    if len(lengths) < 2:
        raise ConfigError(
            f"only {len(lengths)} of the target's responses are over one token long, and training needs two"
        )
    stride = max(20, len(lengths) // _MOST_HELD_OUT)
    held_out = list(lengths)[::stride]
    lengths = {index: length for index, length in lengths.items() if index not in held_out}
    ids = _choose_vocabulary(token_counts, job.vocab_size)
    num_tokens = sum(lengths.values())
    print(f"Training on {num_tokens} tokens of {len(lengths)} responses, over {len(ids)} of the target's tokens")

    learning_rate = job.learning_rate or min(1 / target.hidden_size, 5e-3)
    recipe = Recipe(job.epochs, learning_rate, job.batch_tokens, algorithm.depth)
    recipe_digest = hashlib.sha256(repr((recipe, len(ids), *algorithm.identity)).encode()).hexdigest()
    checkpoint = scratch / f"fit-{recipe_digest[:12]}.pt"
    # The last of the rarest, as a vocabulary's spare ids are at its end.
    rarest_token = target.vocab_size - 1 - int(token_counts.flip(0).argmin())
    setup = Setup(read_target(config), aux_layers, scale, ids, rarest_token, context, algorithm.depth)
    torch.manual_seed(0)
    draft = algorithm.build(setup)
    if config.device.kind == "cuda":
        draft.cuda(config.device.first_gpu)
        torch.set_float32_matmul_precision("high")
    acceptance = Fit(draft, store, recipe, checkpoint).run(lengths, held_out)
    draft.cpu().export(dtype, job.output)
    if not job.keep_answers:
        shutil.rmtree(scratch)
    print(f"Wrote {job.output}: {describe_acceptance(acceptance)}")
    return acceptance


def _is_occupied(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def _for_generation(config: EngineConfig, context: int) -> EngineConfig:
    """Without graphs or overlap, as hidden states are read after each forward pass."""
    pool_tokens = config.memory.max_tokens or max(_POOL_TOKENS, context)
    memory = MemoryConfig(max_tokens=pool_tokens + config.scheduler.page_size)
    device = dataclasses.replace(config.device, graph_sizes=(), overlap=False)
    return dataclasses.replace(config, context_length=context, memory=memory, device=device)


def _gather_responses(
    job: TrainingJob, config: EngineConfig, text: TextAssets, aux_layers: tuple[int, ...], scratch: Path
) -> tuple[int, ResponseStore]:
    tokenizer = Tokenizer(text)
    context = config.context_length or 0

    def requests() -> Iterator[Request]:
        fitting = (tokens for tokens in read_prompts(job.data, tokenizer) if len(tokens) + 8 <= context)
        for seed, tokens in enumerate(islice(fitting, job.samples)):
            room = min(job.max_new_tokens, context - len(tokens))
            sampling = Sampling(room, job.temperature, seed=seed, stop_token_ids=text.eos_token_ids)
            yield Request(tuple(tokens), len(tokens), sampling)

    contents = hashlib.sha256()
    count = 0
    for request in requests():  # first, so that a bad line costs no hours
        contents.update(array("i", [len(request.tokens), *request.tokens]))
        count += 1
    if count < 2:
        raise ConfigError(f"{job.data} has {count} prompts that fit --context-length {context}, and training needs two")
    print(f"{job.data} gives {count} prompts; any that do not fit --context-length {context} are left out")
    origin = {
        "--model-path": [config.model.path, config.model.revision, config.dtype],
        "--data or --samples": contents.hexdigest(),
        "--max-new-tokens": job.max_new_tokens,
        "--context-length": context,
        "--temperature": job.temperature,
        "--json-model-override-args": config.model.overrides,
        "--quantization": config.model.quantization,
        "--kv-cache-dtype": config.kv_cache_dtype,
    }
    _check_origin(scratch, origin)

    store = ResponseStore(scratch / "answers")
    done = sum(index in store for index in range(count))
    if done < count:
        missing = ((index, request) for index, request in enumerate(requests()) if index not in store)
        responses = write_responses(config, text, aux_layers, missing, store)
        for _ in tqdm(responses, "Generating", count, initial=done, unit="response", mininterval=1, smoothing=0):
            pass
        gc.collect()  # the engine's weights and pool, before training takes its own memory
    return count, store


def _check_origin(scratch: Path, origin: dict[str, Any]) -> None:
    """Responses made one way are never mixed with responses made another."""
    file = scratch / "origin.json"
    if before := hub.read_json(file, required=False):
        before = {"--quantization": None, "--kv-cache-dtype": "auto"} | before  # an older file has neither
    if changed := [flag for flag in before if before[flag] != origin.get(flag)]:
        raise ConfigError(f"{scratch} was begun with another {changed[0]}; go back to that, or choose a new --output")
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(origin))
    except OSError as error:
        raise ConfigError(f"cannot write to --output: {error}") from error


def _measure_responses(store: ResponseStore, count: int, vocab_size: int) -> tuple[dict[int, int], Tensor, Tensor]:
    """Returns three things:

    - each usable response's number of tokens to train on, by its index;
    - [vocab_size]: how often each token occurs in the responses;
    - [auxiliary layers * hidden_size]: the root mean square of the auxiliary hidden states.
    """
    lengths = {}
    token_counts = torch.zeros(vocab_size, dtype=torch.int64)
    squares = torch.zeros(())
    for index in range(count):
        response = store.read(index)
        num_tokens = len(response.hidden)
        if num_tokens:
            lengths[index] = num_tokens
            token_counts += response.tokens[response.prompt_len :].bincount(minlength=vocab_size)
            squares = squares + response.aux_hidden_states[-num_tokens:].float().square().sum(0)
    mean_squares = squares / max(sum(lengths.values()), 1)
    return lengths, token_counts, mean_squares.sqrt().clamp(min=1e-6)


def _choose_vocabulary(token_counts: Tensor, most: int) -> Tensor:
    """The commonest tokens, in rising order of id, and a multiple of 64 of them."""
    counts, ids = token_counts.sort(descending=True, stable=True)
    short_of_coverage = counts.cumsum(0) < _VOCAB_COVERAGE * counts.sum()
    needed = int(short_of_coverage.sum()) + 1
    size = min(math.ceil(needed / 64) * 64, most)
    return ids[:size].sort().values
