"""What a drafter asks of the scheduler and the engine, which never ask which drafter it is."""

from dataclasses import dataclass

from pdspec.core.config import TreeShape

# The context length of a draft that reads hidden states. Its config often states fewer positions than it is used for.
ANY_LENGTH = 2**31 - 1


@dataclass(frozen=True, slots=True)
class DraftNeeds:
    """The default is a worker with no draft model."""

    tree: TreeShape | None = None
    scratch_slots: int = 0  # draft KV slots that growing a tree writes, and that nothing reads afterwards
    tokens_after_page: int = 0  # tokens after a page that the page's draft KV depends on
    # Slots by which its KV runs ahead of the target's. Such a drafter reads only tokens, so it may also fall behind.
    draft_slots_ahead: int = 0
    context_length: int = 0  # beyond this it is not asked for draft tokens
    aux_layers: tuple[int, ...] = ()  # it reads the residual that enters each of these layers of the target

    @property
    def lookahead(self) -> int:
        """The slots past a step's last verified token that it may write."""
        return 1 + self.scratch_slots if self.tree else 0
