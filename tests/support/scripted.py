"""The real HTTP application, with a script in place of the workers. A test says what is generated, in what steps."""

import asyncio
import json
from types import SimpleNamespace

from pdspec.api.app import create_app
from pdspec.api.frontend import Frontend
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.registry import Group, Registry
from pdspec.core.config import BalancerConfig, Security
from pdspec.core.messages import Tokens
from pdspec.core.request import Logprob, Request, Sampling
from pdspec.core.worker import TextAssets
from pdspec.sampling.constraint import Grammars
from pdspec.text.parser_flags import with_parsers
from pdspec.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, byte_tokenizer
from tests.support.templates import AGENT

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
]
SPECIAL_MARKERS = [
    *("<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call|>"),
    *(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁sep｜>",
    ),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
]
VOCAB = 259 + len(MARKERS) + len(SPECIAL_MARKERS)
CONTEXT = 8192


def marker_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.add_tokens(MARKERS)
    tokenizer.backend_tokenizer.add_special_tokens(SPECIAL_MARKERS)
    return tokenizer


class Scripted(Dispatcher):
    """Without `marker_tokens`, the model spells its markers out."""

    def __init__(self, tool_format="", template=AGENT, marker_tokens=True):
        super().__init__(Registry([], Security()), BalancerConfig())
        backend = (marker_tokenizer() if marker_tokens else byte_tokenizer()).backend_tokenizer
        text = TextAssets(backend.to_str(), template, '{"eos_token": "</s>"}', (EOS,), "{}")
        self.text = with_parsers(text, tool_format, None)
        self.tokenizer = Tokenizer(self.text)
        self.request = None  # the last that a worker would have had
        info = SimpleNamespace(model_name="scripted", vocab_size=VOCAB)
        self._group = Group((), self.text, [SimpleNamespace(info=info, max_len=CONTEXT)])
        self._app = create_app(Frontend(self, 0), Security())
        self._grammars = Grammars(self.text, VOCAB)
        self._runner = asyncio.Runner()
        self._steps = []
        self._top = ()

    def choose_group(self, name):
        return self._group

    async def serve(self, model, state):
        self.request = state.request
        for number, step in enumerate(self._steps, 1):
            if isinstance(step, Exception):
                raise step
            top_logprobs = tuple(-1.0 - token for token in self._top)
            logprobs = [Logprob(-1.0 - token, self._top, top_logprobs) for token in (*state.request.tokens, *step)]
            echoed = tuple(logprobs[1 : state.request.prompt_len])
            own = tuple(logprobs[state.request.prompt_len :])
            if not state.commit(Tokens("", tuple(step), 0, 0, number == len(self._steps), 0, own, echoed)):
                return
            for _ in range(3):  # so that a stream sends each step alone
                await asyncio.sleep(0)

    def tokens(self, text, ends=True):
        return self.tokenizer.encode(text, False) + [EOS] * ends

    def call(self, path, body, steps=([EOS],), top=()):
        """The status, and the body or the stream's events. `steps` may be a text, which then comes at once."""
        self._steps = [self.tokens(steps)] if isinstance(steps, str) else steps
        self._top = top
        status, raw = self._runner.run(self._post(path, json.dumps(body).encode()))
        if status == 200 and body.get("stream"):
            return status, parse_events(raw.splitlines())
        return status, json.loads(raw)

    def ok(self, *arguments, **options):
        status, response = self.call(*arguments, **options)
        assert status == 200, response
        return response

    def prompt(self, path, body):
        self.ok(path, body)
        return b"".join(map(self.tokenizer.piece, self.request.tokens)).decode()

    def allows(self, text):
        """Whether the last request's grammar does."""
        sampling = Sampling(9999, grammar=self.request.sampling.grammar)
        matcher = self._grammars.constrain(Request((0,), 1, sampling))._committed
        for token in self.tokens(text):
            assert matcher.mask is not None, matcher.error
            if not matcher.mask[token // 8] >> token % 8 & 1:
                return False
            if token in self.text.eos_token_ids:
                break
            matcher.advance(token)
        return True

    async def _post(self, path, body):
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent = []

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        await self._app(scope, incoming.get, send)
        return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def parse_events(lines):
    """Of server-sent events. One that has a name must have the same as its type."""
    events = []
    name = None
    for line in lines:
        if line.startswith(b"event: "):
            name = line[7:].strip().decode()
        elif line.startswith(b"data: {"):
            events.append(json.loads(line[6:]))
            assert name == events[-1].get("type")
    return events
