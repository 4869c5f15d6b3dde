"""What a draft model provides. The engine asks a draft what it needs, and never which one it is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from pdspec.cache.caches import Caches
from pdspec.core.config import DraftConfig, TreeShape
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.identity import Identified
from pdspec.core.model_config import ModelConfig
from pdspec.device.batch import Accepted, ForwardBatch, ImageTokens, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.interface import Kernels
from pdspec.layers.base import Network
from pdspec.layers.causal_lm import CausalLM


class Verified(NamedTuple):
    """What a target step settled for each request: its scheduled tokens, then its accepted draft tokens."""

    req_indices: Tensor
    num_scheduled_tokens: Tensor
    draft_extends: Tensor  # 0 for a request whose draft KV is left to fall behind
    accepted: Accepted
    root_indices: Tensor
    outputs: tuple[Tensor, ...]  # of the target's forward pass, each [tokens, hidden_size]
    kv_only: bool = False  # whether nothing will use the last hidden states, so that `extend` may return any
    # Of a `kv_only` step with one token for each request: the target's own batch, with the tokens that it sampled.
    # Its rows are those of `outputs`, so an extend needs no other layout.
    plain_batch: ForwardBatch | None = None
    next_images: ImageTokens | None = None  # the tokens of `outputs` that a placeholder follows, with its features


class Drafter(Protocol):
    """A draft model's part in a step. Nothing here may read a tensor's values on the host, as graphs capture it.

    A last hidden state, [requests, hidden_size], is the draft's at the root of each request's next tree.
    `num_tokens` is an upper bound, and the tokens beyond those that are needed are padding.
    """

    shape: TreeShape

    def add_request(self, req_index: int, draft_computed: int) -> None:
        """A new request has draft KV in its first `draft_computed` slots."""

    def extend(self, verified: Verified, num_tokens: int) -> Tensor:
        """Draft extend: brings the draft's KV up to the target's, and returns the last hidden states."""

    def propose(self, req_indices: Tensor, last_hidden: Tensor, steps: int) -> tuple[Trees, Tensor]:
        """Draft decode: a tree for each request, and the acceptance probability of each draft token."""

    def store(self, req_indices: Tensor, last_hidden: Tensor) -> None:
        """Leaves in the requests' pages what `resume` will need on another worker."""

    def resume(self, req_indices: Tensor, num_tokens: int) -> Tensor:
        """The last hidden states of requests whose pages have just come from another worker."""


@dataclass(frozen=True)
class DraftFiles:
    """What is known of a draft checkpoint before it is loaded."""

    settings: DraftConfig
    raw: Mapping[str, Any]  # its config.json
    names: Set[str]  # of its tensors; empty if they are made up, or not downloaded yet
    target: CausalLM
    image_placeholder: int | None = None


class Draft(ABC):
    """A draft checkpoint. Its constructor builds `network` without weights, and refuses one that misfits the target."""

    algorithms: ClassVar[tuple[str, ...]]  # its values of --speculative-algorithm

    network: Network
    config: ModelConfig  # of its decoder layers
    needs: DraftNeeds
    identity: tuple[Identified | str, ...]  # all that decides its draft tokens, apart from its weights
    logit_columns: int
    maps_tokens: bool = False  # whether a table gives the target's token for each column of its logits
    stored_size: int = 0  # the size of a hidden state that each page has room for, so that one moves with the KV
    dialect: str  # these two are for people
    reads: str = "none"  # which of the target's hidden states

    def __init__(self, files: DraftFiles, algorithm: str) -> None:
        self.algorithm = algorithm
        self.image_placeholder = files.image_placeholder

    @classmethod
    @abstractmethod
    def recognise(cls, files: DraftFiles) -> str | None:
        """The checkpoint's algorithm, if it is one of this class's."""

    @abstractmethod
    def drafter(self, caches: Caches, stored: Tensor | None, states: RequestStates, kernels: Kernels) -> Drafter:
        """Called once the weights are loaded. `stored` is [pages, stored_size]."""
