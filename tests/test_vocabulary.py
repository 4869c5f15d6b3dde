"""The source, tests and docs use the words that vLLM and SGLang use.

Only words with no other likely sense here can be checked, so "row" and "plan" are left to review.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# What not to write, as a pattern over lower-case words, and what to write in its place.
REPLACEMENTS = {
    r"(un)?guess\w*": "draft token",
    r"chances?": "acceptance probability",
    r"(un|re)?seat(s|ed|ing)?": "request index, or request state",
    r"absorb(s|ing)?": "draft extend",
    r"frontiers?": "last hidden state",
    r"park(s|ed|ing)?": "store",
    r"taps": "auxiliary layers",
    r"by outputs": "column-parallel",
    r"by inputs": "row-parallel",
    r"sink pages?": "padding page",
    r"pullers?": "KV reader",
    r"hand(s|ed|ing)? ?(over|off)s?": "KV transfer",
    r"journeys?": "request state",
    r"tall(y|ies)": "stats",
    r"intake": "validation",
    r"surveys?": "acceptance samples",
    r"transcripts?": "detokenizer",
    r"codec": "tokenizer",
    r"overhangs?": "the tokens that are meant",
}

# Metrics, proto fields and an alert that users already depend on.
RELEASED = (
    "pdspec_guesses_",
    "guesses_accepted_total",
    "guesses_reached_total",
    "guesses_per_request",
    "verified_guesses",
    "handoff_bytes",
    "handoff_failures",
    "handoff_seconds",
    "PdspecHandoversFail",
)

_FOLDERS = (
    "benchmarks",
    "checks",
    "csrc",
    "deploy",
    "docs",
    "helm",
    "pdspec",
    "proto",
    "scripts",
    "tests",
)
_SUFFIXES = {".py", ".pyi", ".cpp", ".h", ".proto", ".md", ".html", ".css", ".js", ".json", ".yaml", ".txt", ".sh"}
# Generated or recorded, and not written here.
_SKIPPED = ("pdspec/rpc/worker_pb2", "tests/release/data/", "tests/real_models/expected/")

_PRIVATE = re.compile(rf"\b({'|'.join(REPLACEMENTS)})\b")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[.,:;]")


def private_words(line):
    """Identifiers are split at underscores and capitals."""
    for name in RELEASED:
        line = line.replace(name, "")
    words = " ".join(_WORD.findall(line)).lower()
    return [match[0] for match in _PRIVATE.finditer(words)]


def written_files():
    yield ROOT / "README.md"
    for folder in _FOLDERS:
        for path in sorted((ROOT / folder).rglob("*")):
            skipped = path.relative_to(ROOT).as_posix().startswith(_SKIPPED)
            if path.suffix in _SUFFIXES and not skipped and path.name != Path(__file__).name:
                yield path


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("int kMaxSeats = num_guesses;", ["seats", "guesses"]),
        ("SINK_PAGE, after a hand-over", ["sink page", "hand over"]),
        ("class KVPuller:", ["puller"]),
        ("stats.handoff_bytes + handoff_count", ["handoff"]),
        ("sparks in a research paper", []),
    ],
)
def test_words_are_found_in_identifiers_and_prose(line, found):
    assert private_words(line) == found


def test_no_private_word_is_used():
    problems = []
    for path in written_files():
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            for word in private_words(line):
                better = next(new for old, new in REPLACEMENTS.items() if re.fullmatch(old, word))
                problems.append(f"{path.relative_to(ROOT)}:{number}: for '{word}', write {better}")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
