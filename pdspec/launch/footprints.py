"""Reads a model's config for a launcher, which would rather not import torch.

Model families are torch modules. `pdspec up` goes on to be the balancer, so it has a short-lived process build them.
"""

import functools
import pickle
import subprocess
import sys

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.core.footprint import Footprint
from pdspec.core.layout import Rank


def read_footprints(config: EngineConfig) -> list[Footprint]:
    """One for each rank. Refuses a config.json that cannot be served."""
    return _read_here(config) if "torch" in sys.modules else _read_apart(config)


def _read_here(config: EngineConfig) -> list[Footprint]:
    from pdspec.runner.footprint import read_footprint

    size = config.device.tp_size
    return [read_footprint(config, Rank(number, size)) for number in range(size)]


@functools.cache
def _read_apart(config: EngineConfig) -> list[Footprint]:
    command = [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve_parent()"]
    child = subprocess.run(command, input=pickle.dumps(config), stdout=subprocess.PIPE, check=False)
    if child.returncode:
        raise PdspecError(f"the process that reads {config.model.path}'s config exited with status {child.returncode}")
    result: list[Footprint] | ConfigError = pickle.loads(child.stdout)
    if isinstance(result, ConfigError):
        raise result
    return result


def serve_parent() -> None:
    results = sys.stdout.buffer
    sys.stdout = sys.stderr  # whatever a plugin prints
    try:
        pickle.dump(_read_here(pickle.load(sys.stdin.buffer)), results)
    except ConfigError as error:
        pickle.dump(error, results)
    results.flush()
