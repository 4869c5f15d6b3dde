"""A real model behind `pdspec up`, for clients whose telemetry is off and that may reach only this machine."""

import os
import sys

import pytest

from tests.clients.weather import KEY, MODEL
from tests.support.processes import Process

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "DO_NOT_TRACK": "1",
}
SERVER_ENVIRONMENT = dict(os.environ)
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]

outside = []


def keep_to_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        outside.append(host)
        raise PermissionError(f"a client tried to reach {host}")


sys.addaudithook(keep_to_loopback)


@pytest.fixture(scope="session")
def cluster():
    flags = f"--model-path HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name {MODEL} --api-key {KEY}"
    flags += (
        " --max-total-tokens 16384 --context-length 2048 --no-speculative-adaptive --speculative-num-draft-tokens 5"
    )
    with Process(f"pdspec up {flags}", key=KEY, env=SERVER_ENVIRONMENT, python=".venv/bin/python") as cluster:
        yield cluster.wait_for_all_roles()
        assert cluster.total("handoff_bytes") > 0
        assert cluster.total("decode_tokens") > 1.2 * cluster.total("decode_steps")
        assert outside == []


@pytest.fixture
def url(cluster):
    return cluster.url
