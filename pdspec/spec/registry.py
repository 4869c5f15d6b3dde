"""Finds out what a draft checkpoint is, and builds it."""

import logging
from collections.abc import Sequence
from typing import TypeVar

from pdspec.core.config import MTP
from pdspec.core.errors import ConfigError
from pdspec.core.plugins import discover
from pdspec.loader.modules import without_weights
from pdspec.spec.drafter import Draft, DraftFiles

log = logging.getLogger(__name__)

_Draft = TypeVar("_Draft", bound=type[Draft])

_FALLBACK = "STANDALONE"  # what a checkpoint is taken for, if no draft recognises it

_DRAFTS: list[type[Draft]] = []


def register_draft(draft: _Draft) -> _Draft:
    _DRAFTS.append(draft)
    return draft


def drafts() -> Sequence[type[Draft]]:
    discover("pdspec.spec.drafters")
    return _DRAFTS


def build_draft(files: DraftFiles) -> Draft:
    """With no weights yet."""
    algorithm = _choose_algorithm(files)
    with without_weights():
        return _draft_of(algorithm)(files, algorithm)


def _choose_algorithm(files: DraftFiles) -> str:
    """The tensors decide, since `architectures` is often wrong. Without tensors, the flag does, and then the config."""
    recognised = (draft.recognise(files) for draft in drafts())
    # If an MTP layer is asked for and there is none, its draft says what is missing.
    fallback = MTP if files.settings.algorithm == MTP else _FALLBACK
    found = next(filter(None, recognised), fallback)
    requested = files.settings.algorithm or found
    if (requested, found) == ("EAGLE", MTP):  # SGLang has one name for both
        return found
    if not files.names:
        return requested
    if _draft_of(requested) is not _draft_of(found):
        path = files.settings.source.path
        raise ConfigError(f"--speculative-algorithm is {requested}, but the tensors of {path} are {found}'s")
    if requested != found:
        log.info("Speculating with %s rather than %s, as that is what the draft's tensors are", found, requested)
    return found


def _draft_of(algorithm: str) -> type[Draft]:
    return next(draft for draft in drafts() if algorithm in draft.algorithms)
