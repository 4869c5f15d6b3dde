"""`pdspec train-draft` from end to end: prompts, answers, vocabulary, fitting, export. Each stage resumes."""

import dataclasses
import gc
import hashlib
import json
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
from pdspec.core.model_config import ModelConfig, parse_config, resolve_dtype
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import TextAssets
from pdspec.loader import hub
from pdspec.loader.checkpoint import open_weights
from pdspec.spec.drafters.eagle.config import default_taps
from pdspec.text.tokenizer import Codec
from pdspec.training.export import export_head
from pdspec.training.fit import Fit, Recipe, describe_acceptance
from pdspec.training.head import TrainableHead
from pdspec.training.prompts import read_prompts
from pdspec.training.responses import AnswerStore, write_answers

_DEFAULT_CONTEXT = 2048
_POOL_TOKENS = 32768
_MOST_HELD_OUT = 64
_VOCAB_COVERAGE = 0.995  # of answer tokens; rarer ones would cost time and hardly ever be guessed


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
    unroll: int
    keep_answers: bool


def train_head(job: TrainingJob, config: EngineConfig, text: TextAssets) -> list[float]:
    """Returns the held-out acceptance by depth."""
    raw, work = hub.read_config(config.model), job.output / "work"
    target, dtype = parse_config(raw), resolve_dtype(raw, config.dtype)
    if not work.exists() and job.output.exists() and (job.output.is_file() or any(job.output.iterdir())):
        raise ConfigError(f"--output {job.output} is not an empty folder, and holds no unfinished training")
    context = config.context_length or min(target.max_positions, _DEFAULT_CONTEXT)
    context = min(context, config.memory.max_tokens or context)
    pool = MemoryConfig(
        max_tokens=(config.memory.max_tokens or max(_POOL_TOKENS, context)) + config.scheduler.page_size
    )
    eager = dataclasses.replace(config.device, graph_sizes=(), overlap=False)  # as features are read after each pass
    config = dataclasses.replace(config, context_length=context, memory=pool, device=eager)
    taps = _choose_taps(target.layers)

    count, store = _gather_answers(job, config, text, taps, work)
    torch.set_num_threads(config.threads)
    lengths, counts, scale = _survey(store, count, target.vocab_size)
    if len(lengths) < 2:
        raise ConfigError(
            f"only {len(lengths)} of the target's answers are over one token long, and training needs two"
        )
    held_out = list(lengths)[:: max(20, len(lengths) // _MOST_HELD_OUT)]
    lengths = {index: length for index, length in lengths.items() if index not in held_out}
    ids = _choose_vocabulary(counts, job.vocab_size)
    print(
        f"Training on {sum(lengths.values())} tokens of {len(lengths)} answers, over {len(ids)} of the target's tokens"
    )

    recipe = Recipe(job.epochs, job.learning_rate or min(1 / target.width, 5e-3), job.batch_tokens, job.unroll)
    checkpoint = work / f"fit-{hashlib.sha256(repr((recipe, len(ids))).encode()).hexdigest()[:12]}.pt"
    head = _new_head(config, target, ids, scale, context)
    if config.device.kind == "cuda":
        head.cuda(config.device.first_gpu)
        torch.set_float32_matmul_precision("high")
    acceptance = Fit(head, ids, store, recipe, checkpoint).run(lengths, held_out)
    export_head(head.cpu(), ids, taps, dtype, job.output)
    if not job.keep_answers:
        shutil.rmtree(work)
    print(f"Wrote {job.output}: {describe_acceptance(acceptance)}")
    return acceptance


def _choose_taps(layers: int) -> tuple[int, ...]:
    if layers < 3:
        raise ConfigError(f"an EAGLE-3 head reads three of its target's layers, and this target has {layers}")
    return default_taps(layers) if layers >= 7 else (1, max(2, layers // 2), max(3, layers - 1))


def _gather_answers(
    job: TrainingJob, config: EngineConfig, text: TextAssets, taps: tuple[int, ...], work: Path
) -> tuple[int, AnswerStore]:
    codec, context = Codec(text), config.context_length or 0

    def requests() -> Iterator[Request]:
        fitting = (tokens for tokens in read_prompts(job.data, codec) if len(tokens) + 8 <= context)
        for seed, tokens in enumerate(islice(fitting, job.samples)):
            room = min(job.max_new_tokens, context - len(tokens))
            sampling = Sampling(room, job.temperature, seed=seed, stop_token_ids=text.eos_token_ids)
            yield Request(tuple(tokens), len(tokens), sampling)

    contents, count = hashlib.sha256(), 0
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
    }
    _check_origin(work, origin)

    store = AnswerStore(work / "answers")
    if (done := sum(index in store for index in range(count))) < count:
        missing = ((index, request) for index, request in enumerate(requests()) if index not in store)
        answers = write_answers(config, text, taps, missing, store)
        for _ in tqdm(answers, "Answering", count, initial=done, unit="answer", mininterval=1, smoothing=0):
            pass
        gc.collect()  # the engine's weights and pool, before training takes its own memory
    return count, store


def _check_origin(work: Path, origin: dict[str, Any]) -> None:
    """Answers made one way are never mixed with answers made another."""
    file = work / "origin.json"
    before = hub.read_json(file, required=False)
    if changed := [flag for flag in before if before[flag] != origin.get(flag)]:
        raise ConfigError(f"{work} was begun with another {changed[0]}; go back to that, or choose a new --output")
    try:
        work.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(origin))
    except OSError as error:
        raise ConfigError(f"cannot write to --output: {error}") from error


def _survey(store: AnswerStore, count: int, vocab_size: int) -> tuple[dict[int, int], Tensor, Tensor]:
    """Each usable answer's number of rows; how often each token is answered; and each feature's root mean square."""
    lengths, counts, squares = {}, torch.zeros(vocab_size, dtype=torch.int64), torch.zeros(())
    for index in range(count):
        answer = store.read(index)
        if rows := len(answer.hidden):
            lengths[index] = rows
            counts += answer.tokens[answer.prompt_len :].bincount(minlength=vocab_size)
            squares = squares + answer.features[-rows:].float().square().sum(0)
    return lengths, counts, (squares / max(sum(lengths.values()), 1)).sqrt().clamp(min=1e-6)


def _choose_vocabulary(counts: Tensor, most: int) -> Tensor:
    """The commonest tokens, in rising order of id, and a multiple of 64 of them."""
    ranked, ids = counts.sort(descending=True, stable=True)
    needed = int((ranked.cumsum(0) < _VOCAB_COVERAGE * ranked.sum()).sum()) + 1
    return ids[: min(-(-needed // 64) * 64, most)].sort().values


def _new_head(config: EngineConfig, target: ModelConfig, ids: Tensor, scale: Tensor, context: int) -> TrainableHead:
    weights, shape = open_weights(config.model, torch.float32), (target.vocab_size, target.width)
    embedding = weights.take("model.embed_tokens.weight", *shape)
    output = (embedding if target.tied_head else weights.take("lm_head.weight", *shape))[ids]
    torch.manual_seed(0)
    head = TrainableHead(target, embedding, output, scale, context)
    head.norm.weight.data.copy_(weights.take("model.norm.weight", target.width))
    return head
