"""Makes a tokenizer.json of Kimi K2's tiktoken.model, without the code that is published beside it.

The file has only the tokens and their ranks. The rule that cuts a text into words is in that code, so it is known here.
"""

import base64
import json
from pathlib import Path
from typing import Any

from pdspec.core.errors import ConfigError
from pdspec.loader import hub

FILE = "tiktoken.model"

_KIMI_CODE = "tokenization_kimi.TikTokenTokenizer"
_MAX_ADDED_TOKENS = 256

# Chinese characters make words of their own. Other words are cut where their case changes.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def check_known(folder: Path) -> None:
    if _KIMI_CODE not in json.dumps(_settings(folder).get("auto_map")):
        raise ConfigError(
            f"{folder} has a {FILE} that is not Kimi K2's, and only its own code, which is never run, can read it; "
            "name a copy of the model that has a tokenizer.json with --tokenizer-path"
        )


def to_tokenizer_json(folder: Path) -> str:
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = _read_ranks(folder / FILE)
    converter: Any = TikTokenConverter(pattern="|".join(_KIMI_WORDS))
    converter.load_tiktoken_bpe = lambda _: ranks  # its own reader needs the tiktoken package
    tokenizer = converter.converted()

    # Added tokens take the next ids in turn, so the gaps between the declared ones are filled.
    declared = _settings(folder).get("added_tokens_decoder", {})
    for id in range(len(ranks), len(ranks) + _MAX_ADDED_TOKENS):
        token = declared.get(str(id), {"content": f"<|reserved_token_{id}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, special=token.get("special", True))])
    return str(tokenizer.to_str())


def _settings(folder: Path) -> dict[str, Any]:
    return hub.read_json(folder / "tokenizer_config.json", required=False)


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(path.read_bytes().rstrip().splitlines(), 1):
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} of {FILE} is not a token in base64 and its rank") from None
    return ranks
