"""A constraint's masks and its failure follow from the grammar and the tokens alone."""

import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
import pytest

from pdspec.core.errors import GenerationError, RequestError
from pdspec.core.request import Request, Sampling
from pdspec.core.step import BROKEN, Tree
from pdspec.core.worker import TextAssets
from pdspec.sampling import matcher
from pdspec.sampling.constraint import Grammars
from pdspec.sampling.matcher import Allowance, Limits, Matcher
from pdspec.text import grammars
from tests.support.checkpoints import EOS, VOCAB, byte_tokenizer

TOKENIZER = byte_tokenizer()
TEXT = TextAssets(TOKENIZER.backend_tokenizer.to_str(), "", "{}", (EOS,), "{}")
MASK_BYTES = 36
ITEM = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}, "age": {"type": "integer"}}}
SCHEMA = {"type": "array", "minItems": 9, "items": ITEM | {"required": ["name"], "additionalProperties": False}}
JSON = grammars.from_schema(SCHEMA, "")
WORDS = r"start: /([a-c]+ ?){1,200}\./"  # its lexer needs more fuel with each word
AMBIGUOUS = 'start: s "."\ns: s s s | s s | /[ab]/'  # its parser needs more items with each letter
# Limits that these two reach within a few dozen tokens.
TIGHT = Allowance(Limits(initial_fuel=3000, mask_fuel=400, mask_items=300), lookahead_fuel=300, lookahead_masks=8)


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def request(grammar, generated=(), **options):
    return Request((0, *generated), 1, Sampling(999, grammar=grammar, stop_token_ids=(EOS,), **options))


def constrain(grammar, generated=(), allowance=None, **options):
    return Grammars(TEXT, VOCAB, allowance or Allowance()).constrain(request(grammar, generated, **options))


def chain(tokens):
    return Tree(tokens, range(len(tokens)), [0.5] * len(tokens))


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def split_masks(masks):
    return [masks[start : start + MASK_BYTES] for start in range(0, len(masks), MASK_BYTES)]


def decode_plainly(constraint, seed, length=90):
    """Random tokens that avoid the end, and the mask before each. The last mask is None if the grammar failed."""
    generator = random.Random(seed)
    endings = {EOS, *encode(".")}
    tokens = []
    masks = []
    while len(tokens) < length and EOS not in tokens:
        try:
            masks.append(constraint.masks(Tree(), 0))
        except GenerationError:
            return tokens, [*masks, None]
        choices = allowed(masks[-1])
        tokens.append(generator.choice([token for token in choices if token not in endings] or choices))
        constraint.advance(tokens[-1:])
    return tokens, masks


def random_tree(future, generator):
    """The true continuation as a chain, then wrong turns that hang from any node."""
    tokens = list(future)
    parents = list(range(len(future)))
    for _ in range(4):
        parents.append(generator.randint(0, len(tokens)))
        tokens.append(generator.choice(encode('abc 1",')))
    return Tree(tokens, parents, [0.5] * len(tokens))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("grammar", "allowance", "fails", "drafts"),
    [
        (JSON, Allowance(lookahead_masks=20), False, True),
        ('start: (a "!")+\na[lazy]: /[a-c]*c/', None, False, True),
        ('start: (a "!")+\na[max_tokens=3]: /[a-c]+/', None, False, False),
        (WORDS, TIGHT, True, True),
        (AMBIGUOUS, TIGHT, True, True),
    ],
    ids=["json", "lazy", "max_tokens", "words", "ambiguous"],
)
def test_drafts_and_failovers_change_no_mask_and_no_failure(grammar, allowance, fails, drafts, seed):
    tokens, expected = decode_plainly(constrain(grammar, allowance=allowance), seed)
    assert (expected[-1] is None) == fails
    generator = random.Random(seed)
    constraint = constrain(grammar, allowance=allowance)
    position = 0
    verified = 0
    while position < len(tokens):
        if generator.random() < 0.1:
            constraint = constrain(grammar, tokens[:position], allowance)
        future = tokens[position : position + 3]
        tree = random_tree(future, generator)
        if generator.random() < 0.5:
            constraint.prune(tree)
            constraint.forced(5)
        masks = split_masks(constraint.masks(tree, len(tree.tokens)))[: 1 + len(future)]
        if future[-1] == EOS:
            masks = masks[: len(future)]
        assert masks[: len(expected) - position] == expected[position : position + len(masks)]
        verified += len(masks) - 1
        accepted = future[: generator.randint(1, len(masks))]
        constraint.advance(accepted)
        position += len(accepted)
    assert bool(verified) == drafts
    if not fails:
        return
    for each in (constraint, constrain(grammar, tokens, allowance)):
        assert not each.prune(chain(encode("a"))).tokens
        assert not each.forced(5).tokens
        with pytest.raises(GenerationError, match="the grammar failed"):
            each.masks(Tree(), 0)


def test_a_failure_stays_with_its_request_on_any_thread():
    compiler = Grammars(TEXT, VOCAB, TIGHT)
    alone = decode_plainly(compiler.constrain(request(WORDS)), 0, length=4)
    bystander = compiler.constrain(request(WORDS))
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: decode_plainly(compiler.constrain(request(WORDS)), 1), range(4)))
    assert runs[0][1][-1] is None
    assert runs == runs[:1] * 4
    assert decode_plainly(bystander, 0, length=4) == alone
    assert decode_plainly(compiler.constrain(request(WORDS)), 0, length=4) == alone


def test_prune_drops_what_is_forbidden_and_renumbers_the_rest():
    a, b, c, x = encode("abcx")
    tree = Tree([x, a, b, b, EOS, VOCAB + 99, c], [0, 0, 1, 2, 4, 2, 4], [0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])
    assert constrain("start: /abc?/").prune(tree) == Tree([a, b, c], [0, 1, 2], [0.6, 0.4, 0.1])


def test_forced_tokens_end_at_a_choice_a_stop_or_the_limit():
    grammar = "start: /one [ab] two/"
    assert constrain(grammar).forced(9).tokens == encode("one ")
    assert constrain(grammar).forced(2).tokens == encode("on")
    assert constrain(grammar, encode("one a")).forced(9).tokens == encode(" two")


def test_min_tokens_holds_at_each_depth_unless_the_grammar_has_ended():
    def may_stop(grammar):
        masks = constrain(grammar, encode("a"), min_new_tokens=3).masks(chain(encode("aa")), 2)
        return [EOS in allowed(mask) for mask in split_masks(masks)]

    assert may_stop("start: /a+/") == [False, False, True]
    assert may_stop("start: /aa?/")[:2] == [False, True]


@pytest.mark.parametrize("token", [BROKEN, VOCAB, *encode("x")])
def test_a_token_that_is_not_allowed_fails_the_next_mask_and_nothing_else(token):
    constraint = constrain("start: /a+/")
    constraint.advance([token, *encode("a")])
    with pytest.raises(GenerationError):
        constraint.masks(Tree(), 0)


def test_what_cannot_be_compiled_is_refused():
    with pytest.raises(RequestError, match="grammar"):
        constrain("start: nothing")
    unreadable = Grammars(TextAssets("{}", "", "{}", (EOS,), "{}"), VOCAB)
    with pytest.raises(RequestError, match="cannot be used with this model"):
        unreadable.constrain(request("start: /a/"))


def test_an_ordinary_step_computes_one_mask_for_a_token_and_one_for_an_allowed_draft(monkeypatch):
    tokens = encode(json.dumps([{"name": "Ann"}]))
    constraint = constrain(JSON, tokens[:10])
    calls = []
    compute = Matcher.mask
    monkeypatch.setattr(Matcher, "mask", lambda self: calls.append(self) or compute(self))

    def step(token, draft_tokens):
        calls.clear()
        constraint.advance([token])
        constraint.forced(8)
        tree = constraint.prune(chain(draft_tokens))
        constraint.advance([])
        constraint.masks(tree, len(tree.tokens))
        return len(calls)

    assert step(tokens[10], []) == 1
    assert step(tokens[11], encode("\0\0")) == 1
    assert step(tokens[12], encode("na")) == 1 + 1 + 2  # the lookahead also computes the root's


def test_a_slow_grammar_consumes_tokens_without_the_gil(monkeypatch):
    """The interpreter is told never to take the GIL away, so the other thread runs only if llguidance lets go."""
    monkeypatch.setattr(matcher, "_SLOW_MASK_SECONDS", -1)
    tokenizer = llguidance.LLTokenizer(TEXT.tokenizer_json, VOCAB, [EOS])
    slow = matcher.Grammar(tokenizer, AMBIGUOUS).compile(Limits())
    slow.mask()
    letter = encode("a")[0]
    slow.consume(letter)
    go = threading.Event()
    ran = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        go.set()
        for _ in range(200):
            if not ran.is_set():
                slow.consume(letter)
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()
