"""What the scheduler asks about speculation. spec/policy.py implements it."""

from typing import Protocol

from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.step import Flags, Ints
from pdspec.scheduling.table import RequestTable


class SpeculationPolicy(Protocol):
    """Each array that it returns has an entry for each of `req_indices`."""

    needs: DraftNeeds
    max_draft_tokens: int  # in any drafter's tree
    deepest: int  # the depth of the draft model's full tree
    depth: int  # of the trees that the next step grows

    def starts_drafting(self, table: RequestTable, req_indices: Ints) -> Flags:
        """Whether each request, which is not decoding yet, gets a first tree."""

    def num_draft_tokens(
        self, table: RequestTable, req_indices: Ints, pool_tokens: int, num_prompt_tokens: int
    ) -> Ints:
        """How many draft tokens each decoding request verifies."""

    def drafters(self, table: RequestTable, req_indices: Ints, num_prompt_tokens: int) -> Flags:
        """Whether each decoding request gets a new tree. Sets `depth`."""
