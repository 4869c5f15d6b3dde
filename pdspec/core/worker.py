"""What a worker says about itself."""

from dataclasses import dataclass, fields
from typing import ClassVar

from pdspec.core.messages import Endpoint

PROTOCOL_VERSION = 1
STEP_SECONDS = tuple(0.001 * 2**power for power in range(14))

# The values of --disaggregation-mode.
COLOCATED = "null"
PREFILL = "prefill"
DECODE = "decode"

# A worker's states. Only a serving worker is given new requests.
SERVING = "serving"
CORDONED = "cordoned"
DRAINING = "draining"
# Of a session, and not of its worker, which has taken the other role. It lasts until its requests have ended.
MOVED = "moved"

# The steps of a Move.
CLAIM = "claim"  # keeps other balancers off it for a few seconds, while it serves on
START = "start"
RELEASE = "release"  # ends a claim

BY_OPERATOR = "An operator asked for it."


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """What two workers must share for one's pages to mean the same to the other. Paths and tree shapes need not.

    `config`, `tokenizer` and `draft_weights` come from core/identity.py.
    """

    protocol: int
    dtype: str
    config: str
    weights: str
    tokenizer: str
    page_size: int
    page_layout: str  # the type and shape of each part of a page
    drafter: str
    draft_weights: str
    transport: str

    @property
    def model(self) -> tuple[str, ...]:
        """What decides the responses. A request may move between workers that share this, and no others."""
        return self.dtype, self.config, self.weights, self.tokenizer

    def differences(self, other: "Fingerprint") -> list[str]:
        pairs = ((field.name, getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return [f"{name} is {ours!r} against {theirs!r}" for name, ours, theirs in pairs if ours != theirs]


@dataclass(frozen=True, slots=True)
class TierInfo:
    name: str
    tokens: int  # that it can hold
    shared_id: str  # equal for the workers that find each other's pages in it; empty if it is this worker's own


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """Fixed for as long as a session lasts."""

    role: str
    launch_role: str  # differs once the role has been changed
    fingerprint: Fingerprint
    endpoint: Endpoint
    model_name: str
    model_path: str
    tokenizer_path: str
    vocab_size: int
    context_length: int
    pool_tokens: int  # no longer request fits; where windows free their pages, more than the pool has slots for
    pool_pages: int = 0  # 0 from an older worker, which has a page for each `page_size` of its tokens
    has_logprobs_after_temperature: bool = False  # an older worker would ignore that option
    max_running_requests: int = 0  # 0 from an older worker
    takes_images: bool = False
    role_reason: str = ""  # a sentence on why the role last changed
    tiers: tuple[TierInfo, ...] = ()


@dataclass(frozen=True, slots=True)
class TextAssets:
    """All that the balancer needs to turn text into tokens and back, so that it needs no model files."""

    tokenizer_json: str
    chat_template: str  # empty where the model has none
    special_tokens_json: str  # the template's variables, such as bos_token
    eos_token_ids: tuple[int, ...]
    sampling_defaults_json: str
    tool_format: str = ""  # empty: as the template suggests
    image_placeholder: str = ""  # the token that marks an image; empty for a model that takes none

    IDENTITY: ClassVar[tuple[str, ...]] = (
        "tokenizer_json",
        "chat_template",
        "special_tokens_json",
        "eos_token_ids",
        "sampling_defaults_json",
        "tool_format",
        "image_placeholder",
    )


@dataclass(frozen=True, slots=True)
class Change:
    """What an operator asks of a worker. An empty field leaves that setting as it is."""

    state: str = ""
    speculation: str = ""  # on or off
    role: str = ""

    def __str__(self) -> str:
        """What the worker is asked to do, to follow "to"."""
        states = {SERVING: "serve again", CORDONED: "take no new requests"}
        wishes = []
        if self.speculation:
            wishes.append(f"turn speculation {self.speculation}")
        if self.role:
            wishes.append(f"take the {self.role} role")
        if self.state and not (self.role and self.state in states):  # in a new role, it always serves
            wishes.append(states.get(self.state, f"be {self.state}"))
        return " and ".join(wishes) or "change nothing"


@dataclass(frozen=True, slots=True)
class Move:
    """One step of a change of role that a balancer makes. balancer/auto_balance.py gives their order."""

    step: str
    balancer: str  # a random id
    role: str = ""
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Acceptance:
    drafter: str
    depth: int
    reached: int  # steps whose path was accepted up to the depth before, and that verified a draft token there
    accepted: int


@dataclass(frozen=True, slots=True)
class TierStats:
    name: str  # host or storage
    used_bytes: int
    capacity_bytes: int
    read_tokens: int
    written_bytes: int
    damaged_entries: int
    problem: str  # empty while it is well


@dataclass(frozen=True, slots=True)
class WorkerStats:
    free_pages: int
    cached_pages: int
    held_pages: int
    running_requests: int = 0
    queued_requests: int = 0
    handoff_bytes: int = 0
    handoff_failures: int = 0
    preemptions: int = 0
    decode_steps: int = 0  # one for each request in each step after its first token
    decode_tokens: int = 0
    stalled_pages: int = 0  # held by reads that their requests have given up on
    queued_tokens: int = 0  # of prompts, not yet computed
    prompt_tokens: int = 0
    cached_tokens: int = 0
    handoff_seconds: float = 0.0
    verified_guesses: int = 0
    draft_depth: int = 0  # this and the next are the budget's choices for the last decode step
    guesses_per_request: float = 0.0
    cost_error: float = 0.0  # the cost model's recent mean error, as a share of a step's time
    speculating: bool = True
    step_counts: tuple[int, ...] = ()  # of steps that took up to each of STEP_SECONDS, and longer
    step_seconds: float = 0.0
    acceptance: tuple[Acceptance, ...] = ()
    request_ids: tuple[str, ...] = ()
    recomputed_tokens: int = 0  # computed again after a pre-emption
    kernel_fallbacks: tuple[str, ...] = ()  # operations that failed the launch check
    expert_imbalance: tuple[float, ...] = ()  # by layer; see runner/expert_loads.py
    encoded_images: int = 0
    encode_seconds: float = 0.0
    work_seconds: float = 0.0  # of `step_seconds`, those that grow with the load; see engine/work.py
    stream_seconds: float = 0.0  # each step's seconds, once for each request that it decoded
    role: str = ""  # this and the next two are as of this reading, and empty from an older worker
    state: str = ""
    claimed_by: str = ""  # the balancer that is about to move it
    tiers: tuple[TierStats, ...] = ()
