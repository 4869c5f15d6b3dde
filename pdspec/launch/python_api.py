"""`pdspec.Engine`: batch work and evaluation from Python, with no server."""

import weakref
from typing import Any, Self

from tqdm import tqdm

from pdspec.api.openai.chat import start_chat
from pdspec.api.openai.chat_body import ChatBody
from pdspec.api.prompts import is_batch
from pdspec.api.sglang.bodies import PER_PROMPT_FIELDS, GenerateBody, SamplingParams, one_each
from pdspec.api.sglang.generate import start_generate
from pdspec.core.errors import RequestError
from pdspec.launch.batch import Batch, Start, naming
from pdspec.launch.batch_runner import BatchRunner
from pdspec.launch.keywords import as_json, check_known, make_body, parse_flags
from pdspec.launch.settings import image_hosts

_PROMPT_FIELDS = ("prompt", "text", "input_ids")


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm starts a thread that it never stops


class Engine:
    """One model, loaded until `close()`, the end of a `with` block, or the end of the program.

    The keywords are the flags of `pdspec serve`, with underscores. Any thread may call its methods.
    """

    def __init__(self, **flags: Any) -> None:
        argv, args = parse_flags(flags)
        # Twice what runs at once, so that the worker always has the next request at hand.
        self._at_once = 2 * args.max_running_requests
        self._runner = BatchRunner(argv, args.random_seed, image_hosts(args))
        weakref.finalize(self, self._runner.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        *,
        use_tqdm: bool = True,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Any:
        """What /generate responds: a dict for one choice, or else a list of every prompt's choices, in order.

        `prompt` is a text, a list of token ids, or a list of such prompts. `fields` are those of /generate.
        With `return_exceptions`, a request that fails has its error in place of each of its choices.
        """
        fields = as_json(fields | {"prompt": prompt, "sampling_params": sampling_params, "input_ids": input_ids})
        named = [name for name in _PROMPT_FIELDS if name in fields]
        if len(named) != 1:
            raise RequestError("prompt", "give either prompt or input_ids")
        given = fields.pop(named[0])
        is_list = given == [] or is_batch(given)
        prompts = given if is_list else [given]
        own = {name: one_each(fields[name], len(prompts), name) for name in PER_PROMPT_FIELDS if name in fields}
        if is_list and fields.get("image_data"):
            own["image_data"] = one_each(fields["image_data"], len(prompts), "image_data")
        bodies = []
        for index, content in enumerate(prompts):
            body = fields | {name: values[index] for name, values in own.items()}
            body["text" if isinstance(content, str) else "input_ids"] = content
            with naming(index, len(prompts)):
                check_known(body.get("sampling_params"), SamplingParams)
                bodies.append(make_body(body, GenerateBody))

        choices = []
        results = self._run(start_generate, bodies, use_tqdm and is_list, return_exceptions)
        for parsed, result in zip(bodies, results, strict=True):
            choices += result if isinstance(result, list) else [result] * parsed.num_choices
        return choices if is_list or len(choices) > 1 else choices[0]

    def chat(self, messages: Any, *, use_tqdm: bool = True, return_exceptions: bool = False, **fields: Any) -> Any:
        """What /v1/chat/completions responds: a dict for one conversation, or a list for a list of them.

        `fields` are those of that route, and apply to every conversation.
        """
        fields = as_json(fields | {"messages": messages})
        given: Any = fields.get("messages")
        is_list = isinstance(given, list) and all(isinstance(item, list) for item in given)
        conversations = given if is_list else [given]
        bodies = []
        for index, conversation in enumerate(conversations):
            with naming(index, len(conversations)):
                bodies.append(make_body(fields | {"messages": conversation}, ChatBody))
        results = self._run(start_chat, bodies, use_tqdm and is_list, return_exceptions)
        return results if is_list else results[0]

    def close(self) -> None:
        """Frees the model. It may be called again."""
        self._runner.close()

    shutdown = close  # SGLang's name

    def _run(self, start: Start, bodies: list[Any], use_tqdm: bool, return_exceptions: bool) -> list[Any]:
        batch = Batch(start, bodies, self._at_once, return_exceptions)
        with _Bar(total=len(bodies), unit="request", disable=not use_tqdm) as bar:
            self._runner.run(batch, lambda: bar.update(len(batch.results) - bar.n))
        return [batch.results[index] for index in range(len(bodies))]
