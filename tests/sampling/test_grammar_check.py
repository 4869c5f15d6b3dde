"""The balancer survives any grammar, and passes on only what a worker survives."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdspec.api import grammars
from pdspec.api.fields import SamplingFields
from pdspec.core.errors import RequestError
from pdspec.text import grammar_check
from tests.sampling.test_constraint import constrain, encode


def gbnf_chain(length):
    productions = [f'r{index} ::= "a" r{index + 1}' for index in range(length)]
    return "\n".join(["root ::= r0", *productions, f'r{length} ::= "b"'])


def lark_chain(length):
    productions = [f"r{index}: r{index + 1}" for index in range(length)]
    return "\n".join(["start: r0", *productions, f'r{length}: "b"'])


def reference_chain(length):
    definitions = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"const": 1}}}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"ebnf": gbnf_chain(100)}, "aaaa"),
        ({"ebnf": lark_chain(1000)}, "b"),
        ({"json_schema": reference_chain(1000)}, "1"),
        ({"ebnf": "\n" * 200_000 + 'root ::= "b"'}, "b"),
    ],
    ids=["gbnf", "lark", "schema", "blank lines"],
)
def test_a_long_grammar_reaches_a_worker_intact(options, text):
    grammar = grammars.from_fields_blocking(SamplingFields(**options)).grammar
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(constrain, grammar).result().forced(4).tokens == encode(text)


@pytest.mark.parametrize(
    ("field", "source"), [("ebnf", lark_chain(12_000)), ("json_schema", reference_chain(7000))], ids=["lark", "schema"]
)
def test_a_chain_that_would_overflow_the_stack_is_refused(field, source):
    with pytest.raises(RequestError, match=f"{field}.*too long a chain"):
        grammars.from_fields_blocking(SamplingFields(**{field: source}))


def test_a_grammar_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(grammar_check, "_CPU_SECONDS", 0.1)
    with pytest.raises(RequestError, match=r"ebnf.*takes more than"):
        grammars.from_fields_blocking(SamplingFields(ebnf=gbnf_chain(10_000)))


def test_long_grammars_leave_the_shared_threads_free(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(grammar_check, "_check_in_child", lambda *_: release.wait() and grammar_check.Verdict("long"))

    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        long = asyncio.create_task(grammars.from_fields(SamplingFields(ebnf=gbnf_chain(100))))
        short = asyncio.create_task(grammars.from_fields(SamplingFields(regex="a")))
        try:
            assert await asyncio.wait_for(short, 30)
        finally:
            release.set()
        assert (await long).grammar == "long"

    asyncio.run(run())
