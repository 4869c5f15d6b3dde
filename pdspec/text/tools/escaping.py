"""Rewrites a Lark grammar so that it matches its texts as they are written inside a JSON string.

A model writes a custom tool's input as a string argument, where a quote or a newline is two characters.

llguidance's lexer never goes back. After a terminal such as /.+/ it takes any backslash as more of that terminal, so
an escaped newline could not follow. A grammar with no recursion is therefore made into a single terminal.
"""

import functools
import json
import re

from llguidance import LLMatcher, LLTokenizer

from pdspec.core.errors import RequestError
from pdspec.text import grammar_check

_ESCAPED = '"\\\n\r\t'  # other control characters cannot be written
_UNESCAPED = r'[^"\\\x00-\x1F]'

_STRING = r'"(?:\\.|[^"\\])*"'
_LARK_TOKEN = re.compile(
    rf"""
    (?P<comment> (?://|\#) [^\n]* )
    | (?P<options> %llguidance \s* \{{ [^}}]* \}} )
    | %import \s+ common \s* (?: \. (?P<imported> \w+ ) (?: \s* -> \s* (?P<alias> \w+ ) )? | \( (?P<list> [^)]* ) \) )
    | (?P<first> {_STRING} ) \s* \.\. \s* (?P<last> {_STRING} )
    | (?P<string> {_STRING} ) (?P<any_case> i\b )?
    | / (?P<regex> (?:\\.|[^/\\])+ ) / (?P<flags> [a-z]* )
    | (?P<refused> %json | %regex | %lark | <[^<>\s]+> | ~ (?! \s*\d ) )
    | (?P<ignore> %ignore )
    | (?P<label> -> \s* [\w-]+ )
    | (?: ^ [!?] )? (?P<name> [A-Za-z_][\w-]* )
    """,
    re.VERBOSE | re.MULTILINE,
)
_CLASS_ITEM = r"\\.|[^\[\]\\]"
_REGEX_TOKEN = re.compile(
    rf"""
    \( \? (?P<flags> [a-zA-Z-]* ) (?P<flags_end> [:)] )
    | (?P<open> \( (?: \? P? < \w+ > )? )
    | (?P<close> \) )
    | \{{ [\d,\s]+ \}} | [|*+?^$] | \\[Az]
    | (?P<atom>
        \[ \^? \]? (?: {_CLASS_ITEM} | \[ (?:{_CLASS_ITEM})* \] )* \]
        | \\ (?: [pPxuU] \{{ [^}}]* \}} | x\w{{2}} | u\w{{4}} | U\w{{8}} | [pP]. | . )
        | .
    )
    """,
    re.VERBOSE | re.DOTALL,
)
# The terminals of Lark's `common` that can match a character that is escaped.
_COMMON = {
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}


def escape_grammar(lark: str, field: str) -> str:
    """`lark` has been checked."""
    if not any(token["ignore"] for token in _LARK_TOKEN.finditer(lark)):
        single = f"{_rewrite(lark, field, as_terminals=True)}\nstart: {_terminal_name('start')}"
        if not grammar_check.check(single, is_ebnf=True).problem:
            return single
    return _rewrite(lark, field, as_terminals=False)


def _terminal_name(rule: str) -> str:
    return f"RULE-{rule.upper()}"


def _rewrite(lark: str, field: str, as_terminals: bool) -> str:
    def rewrite(token: re.Match[str]) -> str:
        if token["label"]:
            return ""
        if as_terminals and token["name"] and token["name"].islower():
            return _terminal_name(token["name"])
        if token["refused"]:
            raise RequestError(field, f"{token['refused']} is not supported in a custom tool")
        if token["imported"]:
            return _import(token["imported"], token["alias"] or token["imported"])
        if token["list"]:
            return "\n".join(_import(name, name) for name in re.findall(r"\w+", token["list"]))
        if token["first"]:
            first, last = (ord(_unquote(token[end])) for end in ("first", "last"))
            return _regex(rf"[\x{{{first:x}}}-\x{{{last:x}}}]")
        if token["string"]:
            written = _quote(_unquote(token["string"]))[1:-1]
            return _quote(written) + (token["any_case"] or "")
        if token["regex"]:
            if "x" in token["flags"] or re.search(r"\(\?[a-zA-Z]*x", token["regex"]):
                raise RequestError(field, "the regex flag x is not supported in a custom tool")
            return _regex(token["regex"], token["flags"])
        return token[0]

    return _LARK_TOKEN.sub(rewrite, lark)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unquote(literal: str) -> str:
    as_json = re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], literal)
    return str(json.loads(as_json))


def _import(name: str, alias: str) -> str:
    if name in _COMMON:
        return f"{alias}: {_regex(_COMMON[name])}"
    return f"%import common.{name} -> {alias}"


def _regex(regex: str, flags: str = "") -> str:
    """Each part that matches one character becomes a choice: that character plain, or one of the escapes."""
    dot_matches_all = ["s" in flags]  # for each group that is open
    pieces = []
    for token in _REGEX_TOKEN.finditer(regex):
        if token["open"] or token["flags_end"] == ":":
            dot_matches_all.append(dot_matches_all[-1])
        elif token["close"]:
            dot_matches_all.pop()
        turned_on, _, turned_off = (token["flags"] or "").partition("-")
        if "s" in turned_on + turned_off:
            dot_matches_all[-1] = "s" in turned_on
        atom = token["atom"]
        if atom == ".":
            atom = r"[\s\S]" if dot_matches_all[-1] else r"[^\n]"
        pieces.append(_escape_atom(atom) if atom else token[0])
    return f"/{''.join(pieces)}/{flags}"


@functools.lru_cache(maxsize=1024)
def _escape_atom(atom: str) -> str:
    if len(atom) == 1 and atom not in _ESCAPED:
        return atom
    # llguidance says what the atom matches, since Python's regexes are of another dialect.
    matcher = LLMatcher(_byte_tokenizer(), f"start: /{atom}/", log_level=0)
    matched = [character for character in _ESCAPED if matcher.validate_tokens([ord(character)])]
    escapes = [_quote(character)[1:-1].replace("\\", "\\\\") for character in matched]
    return f"(?:[[{atom}]&&{_UNESCAPED}]{''.join(f'|(?-i:{escape})' for escape in escapes)})"


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
