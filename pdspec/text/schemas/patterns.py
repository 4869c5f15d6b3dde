"""Regular expressions for llguidance, which has no look-around, and those that stand for formats."""

import re

NATIVE_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# Any string will do for these, or they are about numbers.
ANNOTATING_FORMATS = {
    *("path", "file-path", "directory-path", "binary", "password", "enum"),
    *("int32", "int64", "float", "double"),
}

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_BASE64 = "^({0}{{4}})*({0}{{2}}==|{0}{{3}}=)?$"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31"
# Those of the native formats are for property names, which llguidance constrains only by a pattern.
FORMAT_PATTERNS = {
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
    "date": f"^[0-9]{{4}}-({_DAY})$",
    "byte": _BASE64.format("[A-Za-z0-9+/]"),
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "ipv4interface": rf"^{_OCTET}(\.{_OCTET}){{3}}(/(3[0-2]|[12]?[0-9]))?$",
    "json-pointer": "^(/([^~/]|~[01])*)*$",
}

# An escape, a class, the opening of a group, a count, or a character.
_TOKEN = re.compile(r"\\[pPux]\{\w[\w=]*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|\{\d+,?\d*\}|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
# JavaScript's and Python's spellings, and Rust's.
_SPELLINGS = {"[^]": r"[\s\S]", r"\Z": "$", r"\0": r"\x00", "{": r"\{"}
# The texts at whose start a negative look-ahead holds. These are in zod's e-mail address and pydantic's Decimal.
_COMPLEMENTS = {
    r"(?!\.)": r"^([^.][\s\S]*)?$",
    r"(?!.*\.\.)": r"^\.?([^.\n]+\.)*[^.\n]*(\n[\s\S]*)?$",
    r"(?!^[-+.]*$)": "[^-+.]",
    r"(?!\s*$)": r"\S",
}


def is_balanced(pattern: str) -> bool:
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += _nesting(token)
        if depth < 0:
            return False
    return depth == 0


def conjuncts(pattern: str) -> list[str]:
    """Patterns that all match just where `pattern` does. Look-aheads at its start become patterns of their own."""
    terms = _terms(pattern)
    if terms[:1] != ["^"] or "|" in terms:
        return ["".join(terms)]
    conditions = []
    rest = terms[1:]
    while rest and (rest[0].startswith("(?=") or rest[0] in _COMPLEMENTS):
        if rest[1:] and rest[1][0] in "?*+{":
            break
        look_ahead = rest.pop(0)
        conditions.append(_COMPLEMENTS.get(look_ahead) or _at_start(look_ahead[3:-1]))
    return ["^" + "".join(rest), *conditions]


def without_assertions(pattern: str) -> str:
    """Matches all that `pattern` does, and more."""
    kept = []
    depth = 0  # within a look-around
    for token in _TOKEN.findall(pattern):
        if depth or token in _LOOK_AROUND:
            depth += _nesting(token)
            if not depth:
                kept.append("()")  # a count may follow
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def _at_start(pattern: str) -> str:
    terms = _terms(pattern)
    return f"^({pattern})" if "|" in terms else f"^{pattern}"


def _terms(pattern: str) -> list[str]:
    """Its tokens as Rust spells them, with each outermost group as one."""
    terms: list[list[str]] = []
    depth = 0
    for token in _TOKEN.findall(pattern):
        if not depth:
            terms.append([])
        terms[-1].append(_respelled(token))
        depth += _nesting(token)
    return ["".join(term) for term in terms]


def _respelled(token: str) -> str:
    if token in _SPELLINGS:
        return _SPELLINGS[token]
    if token.startswith("["):  # in Rust another bracket would open a class within the class
        return "[" + re.sub(r"(\\.)|\[", lambda match: match[1] or r"\[", token[1:])
    return token


def _nesting(token: str) -> int:
    if token.startswith("("):
        return 1
    return -1 if token == ")" else 0
