"""Checkpoints written by each format's own library.

`make test-formats` installs those libraries, and runs this folder without tests/conftest.py.
"""

import os

import pytest
import torch

from tests.formats.compare import SIZES
from tests.support.checkpoints import random_model

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # its default for two cores is too few for its own loader
os.environ |= {"GPTQMODEL_DISABLE_PACK_EXT": "1", "TORCHDYNAMO_DISABLE": "1"}  # it would compile for a minute
torch.set_num_threads(1)


@pytest.fixture
def model():
    return random_model("llama", **SIZES)
