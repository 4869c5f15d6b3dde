"""A cluster inside the test's process, with real sockets and transports. It starts at once, and can be reached into."""

import asyncio
import contextlib
import dataclasses
import threading

from pdspec.api.app import create_app
from pdspec.api.frontend import Frontend
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.registry import Member, Registry
from pdspec.core.config import Security
from pdspec.engine.build import build_engine
from pdspec.launch.flags import lb_parser, serve_parser
from pdspec.launch.http import bind, http_server, url_of
from pdspec.launch.serve import preflight
from pdspec.launch.settings import balancer_config, engine_config
from pdspec.worker.service import WorkerService
from pdspec.worker.supervisor import running
from tests.support.client import Client, wait_until

PLAIN = "--speculative-algorithm NONE"
TOKEN = "a-cluster-token"


def make_config(model, flags="", role="null", **transfer):
    args = serve_parser().parse_args(f"--model {model} --max-total-tokens 8192 --threads 1 {flags}".split())
    config = engine_config(args, role)
    return dataclasses.replace(config, transfer=dataclasses.replace(config.transfer, **transfer))


class Cluster(Client):
    def __init__(self, configs, balancer=""):
        """Unless the `balancer`'s flags say otherwise, every prompt is split, however much decode has cached."""
        self._balancing = balancer_config(lb_parser().parse_args(f"--local-prefill-tokens 0 {balancer}".split()))
        self._intercept = lambda read, pool, local: read()
        self.texts = [preflight(config) for config in configs]
        self.engines = [build_engine(config, text) for config, text in zip(configs, self.texts, strict=True)]
        self._socket = bind("127.0.0.1", 0)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self.registry = None
        self._watch(self.engines[-1]._transport)
        super().__init__(url_of(self._socket), TOKEN)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self.registry and len(self.registry.clients) == len(self.engines) and self._server.started)
        wait_until(lambda: self.call("/health") and self.registry.pairs.settled)
        return self

    def __exit__(self, *error):
        try:
            if not any(error):
                self.wait_idle()
        finally:
            self._server.should_exit = self._server.force_exit = True
            self._thread.join()

    def intercept_reads(self, intercept):
        """`intercept(read, pool, local)` takes the place of each of decode's reads; `read()` is the real one."""
        self._intercept = intercept

    def kill(self, index):
        """To the balancer, the worker has died: its connections close, and it never responds again."""
        asyncio.run_coroutine_threadsafe(self._grpc[index].stop(None), self._loop).result()

    def _watch(self, transport):
        if not transport:
            return
        connect = transport.connect
        own = transport._own
        pool = own._pool if own.name == "nixl" else own._pages.pool

        def intercepted_connect(peer):
            connection = connect(peer)
            read = connection.read
            connection.read = lambda remote, local: self._intercept(lambda: read(remote, local), pool, local)
            return connection

        transport.connect = intercepted_connect

    async def _run(self):
        async with contextlib.AsyncExitStack() as stack:
            members = []
            security = Security(cluster_token=TOKEN)
            is_one_server = [engine.info.role for engine in self.engines] == ["null"]
            self._grpc = []
            self._loop = asyncio.get_running_loop()
            for engine, text in zip(self.engines, self.texts, strict=True):
                service = WorkerService(engine, text, security)
                server, port, own_port = await service.start("127.0.0.1", 0)
                self._grpc.append(server)
                stack.push_async_callback(server.stop, None)
                await stack.enter_async_context(running(engine, 300))
                own_session = service.run_session if is_one_server else None
                members.append(Member(f"http://127.0.0.1:{port}", engine.info.role, own_port, own_session=own_session))
            self.urls = [member.url for member in members]
            registry = Registry(members, security, self._balancing.prefill_fallback)
            self.frontend = Frontend(Dispatcher(registry, self._balancing), None)
            app = create_app(self.frontend, security, grpc_port=port if is_one_server else None)
            self._server = http_server(app, security, self._balancing)
            self.registry = registry
            connecting = asyncio.create_task(registry.run())
            await self._server.serve([self._socket])
            connecting.cancel()
            await asyncio.wait([connecting])


def colocated(model, flags="", balancer=""):
    return Cluster([make_config(model, flags)], balancer)


def split(model, flags="", prefill="", decode="", transport="zmq", counts=(1, 1), balancer="", **transfer):
    flags += f" --disaggregation-transfer-backend {transport}"
    roles = [("prefill", prefill)] * counts[0] + [("decode", decode)] * counts[1]
    return Cluster([make_config(model, f"{flags} {own}", role, **transfer) for role, own in roles], balancer)


def fixed_tree(draft, steps=3, topk=2, nodes=8):
    return (
        f"--speculative-draft-model-path {draft} --speculative-num-steps {steps} --speculative-eagle-topk {topk} "
        f"--speculative-num-draft-tokens {nodes} --no-speculative-adaptive"
    )
