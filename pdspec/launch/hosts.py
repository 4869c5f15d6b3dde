"""What every node of a worker over several hosts works out before it loads: where they meet, and what must agree."""

import errno
import hashlib
import importlib.metadata
import ipaddress
import json
import logging
import socket
import time
from argparse import Namespace
from pathlib import Path

import pdspec
from pdspec.core.config import EngineConfig, ModelSource, Security
from pdspec.core.errors import ConfigError
from pdspec.distributed.nodes import Nodes
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import dist_timeout, meeting_address
from pdspec.loader import hub
from pdspec.rpc.streams import address
from pdspec.transfer.select import choose_backend

log = logging.getLogger(__name__)

_SHARED_GROUPS = ("model", "memory and scheduling", "speculation", "transfer", "role")
# Paths, and what is about one host. The files are compared in their place.
_OWN_FLAGS = (
    "--model-path",
    "--tokenizer-path",
    "--chat-template",
    "--download-dir",
    "--speculative-draft-model-path",
    "--speculative-token-map",
    "--base-gpu-id",
    "--threads",
    "--mem-fraction-static",
    "--disaggregation-ib-device",
    "--disaggregation-bootstrap-port",
    "--supervised-socket",
    "--node-rank",
    "--dist-init-addr",
    "--dist-timeout",
)
# Reading all of a large model on every host would take as long as loading it several times.
_SAMPLES = 64
_SAMPLE_BYTES = 16 << 10
_RETRY_SECONDS = 1


def admit_nodes(config: EngineConfig, args: Namespace, security: Security) -> Nodes:
    """For node 0. It starts to listen, and returns at once."""
    host, port = meeting_address(args)
    try:
        listener = _listen(host, port, dist_timeout(args))
    except OSError as error:
        raise ConfigError(
            f"cannot listen on --dist-init-addr {args.dist_init_addr}: {error.strerror}; "
            "it must be an address of the host that has --node-rank 0, with a free port"
        ) from error
    name = host
    host = listener.getsockname()[0]
    if is_loopback(host) and not is_loopback(name):  # as Debian's /etc/hosts has it for the host's own name
        log.warning("%s is %s here, which no other host can reach; give --dist-init-addr an address", name, host)
    log.info("This is node 0 of %d; the others join at %s", config.device.nnodes, address(host, port))
    if not security.token and not is_loopback(host):
        log.warning("With no --cluster-token, whoever reaches --dist-init-addr can join this worker, and read prompts")
    return Nodes(listener, config.device.nnodes, security.token or "", shared_settings(config, args))


def shared_settings(config: EngineConfig, args: Namespace) -> dict[str, str]:
    """By the names that an error gives them. None is a secret."""
    source = hashlib.sha256()
    for path in sorted(Path(pdspec.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    settings = {
        "pdspec": f"{pdspec.__version__} (source {source.hexdigest()[:8]})",
        "PyTorch": importlib.metadata.version("torch"),
    }
    parser = serve_parser()
    for action in parser._actions:
        flag = action.option_strings[0]
        if parser.group_of(flag) in _SHARED_GROUPS and flag not in _OWN_FLAGS:
            value = getattr(args, action.dest)
            settings[flag] = "absent" if value in (None, "") else str(value)
    # As they turn out on this host.
    settings["--device"] = config.device.kind
    settings["--disaggregation-transfer-backend"] = choose_backend(config.transfer)
    settings["--dtype"] = config.dtype
    if config.transfer.encrypted:
        settings["--ssl-certfile"] = "given"
    if config.speculation.draft:
        settings["a draft model"] = "given"
    if draft := config.speculation.draft or config.speculation.default_draft:
        settings["--speculative-token-map"] = "given" if draft.token_map else "absent"
    return settings


def model_files(config: EngineConfig) -> dict[str, str]:
    """A short digest of each file that ranks load, by its name. It downloads those that are missing."""
    sources = {"model": config.model}
    draft = config.speculation.draft
    if draft and not draft.source.has_files_of(config.model):
        sources["draft"] = draft.source
    digests: dict[str, str] = {}
    for owner, source in sources.items():
        digests |= {f"the {owner}'s {name}": digest for name, digest in _digests(source).items()}
    return digests


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digests(source: ModelSource) -> dict[str, str]:
    text = json.dumps(hub.read_config(source), sort_keys=True)
    digests = {"config.json": hashlib.sha256(text.encode()).hexdigest()[:8]}
    if not source.dummy:
        for path in hub.weight_files(hub.fetch_weights(source)):
            digests[path.name] = _sample(path)
    return digests


def _sample(path: Path) -> str:
    """Of its size, and of evenly spaced blocks, which are all of a small file."""
    try:
        size = path.stat().st_size
        digest = hashlib.sha256(b"%d" % size)
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()[:8]


def _listen(host: str, port: int, seconds: float) -> socket.socket:
    """A name gets `seconds` to become this host's, since DNS learns of a new pod some time after it starts."""
    deadline = time.monotonic() + seconds
    warned = False
    while True:
        try:
            family, *_, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(resolved, family=family)
        except OSError as error:
            if not _may_pass(host, error) or time.monotonic() > deadline:
                raise
            if not warned:
                log.warning("Waiting for %s to name this host: %s", host, error.strerror)
                warned = True
        time.sleep(_RETRY_SECONDS)


def _may_pass(host: str, error: OSError) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL
    return False
