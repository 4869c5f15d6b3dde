"""These tests run on a GPU where PyTorch sees one, and otherwise on CPU, under Triton's interpreter.

`make check-cuda` runs them without tests/conftest.py, so they need no web stack and no network.
"""

import os

import pytest
import torch

from pdspec.kernels.reference import ReferenceKernels
from tests.support import blocks, checkpoints, heads

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def device():
    torch.set_num_threads(1)
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A small random target, a noisy copy of it, an EAGLE-3 head and two block drafters.

    Those three are random too. They are accepted at high temperatures, where the noise shared with the target decides.
    """
    folder = tmp_path_factory.mktemp("models")
    sizes = {"num_hidden_layers": 3, "max_position_embeddings": 96}
    config = heads.LAYER | {"draft_vocab_size": 200, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}}
    return {
        "target": checkpoints.save(folder / "target", checkpoints.random_model(**sizes)),
        "STANDALONE": checkpoints.save(folder / "draft", checkpoints.random_model(noise=0.15, **sizes)),
        "EAGLE3": heads.save_head(
            folder / "head", config, heads.random_tensors(heads.LAYER, "midlayer", True, draft_vocab=200)
        ),
        "DFLASH": blocks.write(folder / "dflash", blocks.config_of("z-lab")),
        "DSPARK": blocks.write(folder / "dspark", blocks.config_of("DeepSpec", **blocks.DSPARK)),
    }


@pytest.fixture
def triton_kernels(device, monkeypatch):
    pytest.importorskip("triton")
    from pdspec.kernels.triton import TritonKernels

    if device.type == "cpu":
        from tests.support.interpreter import skip_idle_work

        skip_idle_work(monkeypatch)
    return TritonKernels(device)


@pytest.fixture
def both(triton_kernels, device):
    torch.manual_seed(0)
    return triton_kernels, ReferenceKernels(device)
