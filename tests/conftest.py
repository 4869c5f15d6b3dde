import gc
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from pdspec.core.config import TransferConfig
from pdspec.launch.cli import main
from pdspec.transfer.select import ucx_settings
from tests.support import checkpoints, language

os.environ |= ucx_settings(TransferConfig())  # loopback only
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # bit-for-bit results are the CPU's; `make check-cuda` is for a GPU
os.environ["TRITON_INTERPRET"] = "1"  # before a test module imports transformers' models, which import Triton
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and OpenMP's threads would spin against each other
torch.set_num_threads(1)
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(20_000)  # as the commands do


def pytest_collection_modifyitems(items):
    """Files that compile, start processes or interpret kernels go first, so that both cores stay busy to the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("csrc", "cuda", "launch", "engine"))


@pytest.fixture(scope="session", autouse=True)
def own_cost_cache(tmp_path_factory):
    real_cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(Path(real_cache, "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama in bf16, with a byte-level tokenizer."""
    return checkpoints.save(tmp_path_factory.mktemp("tiny"), checkpoints.random_model())


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """`tiny` with noise in its weights: it predicts the same token often, but not always."""
    return checkpoints.save(tmp_path_factory.mktemp("draft"), checkpoints.random_model(noise=0.15))


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives the folder that `make` fills. Of the processes that share a run, only the first to ask calls it."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def get(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                unfinished = tmp_path_factory.mktemp(name) / name
                make(unfinished)
                unfinished.rename(shared / name)
        return str(shared / name)

    return get


@pytest.fixture(scope="session")
def learned(made_once):
    """A small target that has learnt a toy language."""
    return made_once("learned", language.train_target)


@pytest.fixture(scope="session")
def learned_head(made_once, learned):
    """An EAGLE-3 head for it, from `pdspec train-draft`."""

    def train(folder):
        data = language.write_prompts(folder.with_name("prompts.jsonl"), 300)
        command = f"train-draft --model {learned} --data {data} --output {folder} --threads 1"
        assert main(f"{command} --max-new-tokens 48 --epochs 4 --batch-tokens 128".split()) == 0

    return made_once("head", train)
