from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Commands(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, items: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class Events(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, items: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("generate", "prefill", "reserve", "pull", "renew", "end_lease", "confirm", "abort", "flush", "compute", "probe", "preprocess", "image_sent")
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    END_LEASE_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    PREPROCESS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SENT_FIELD_NUMBER: _ClassVar[int]
    generate: Generate
    prefill: Prefill
    reserve: Reserve
    pull: Pull
    renew: Renew
    end_lease: EndLease
    confirm: Confirm
    abort: Abort
    flush: Flush
    compute: Compute
    probe: Probe
    preprocess: Preprocess
    image_sent: ImageSent
    def __init__(self, generate: _Optional[_Union[Generate, _Mapping]] = ..., prefill: _Optional[_Union[Prefill, _Mapping]] = ..., reserve: _Optional[_Union[Reserve, _Mapping]] = ..., pull: _Optional[_Union[Pull, _Mapping]] = ..., renew: _Optional[_Union[Renew, _Mapping]] = ..., end_lease: _Optional[_Union[EndLease, _Mapping]] = ..., confirm: _Optional[_Union[Confirm, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ..., flush: _Optional[_Union[Flush, _Mapping]] = ..., compute: _Optional[_Union[Compute, _Mapping]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., preprocess: _Optional[_Union[Preprocess, _Mapping]] = ..., image_sent: _Optional[_Union[ImageSent, _Mapping]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("tokens", "reserved", "leased", "pulled", "lease_ended", "flushed", "refused", "failed", "status", "preprocessed", "image_wanted")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    PULLED_FIELD_NUMBER: _ClassVar[int]
    LEASE_ENDED_FIELD_NUMBER: _ClassVar[int]
    FLUSHED_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PREPROCESSED_FIELD_NUMBER: _ClassVar[int]
    IMAGE_WANTED_FIELD_NUMBER: _ClassVar[int]
    tokens: Tokens
    reserved: Reserved
    leased: Leased
    pulled: Pulled
    lease_ended: LeaseEnded
    flushed: Flushed
    refused: Refused
    failed: Failed
    status: Status
    preprocessed: Preprocessed
    image_wanted: ImageWanted
    def __init__(self, tokens: _Optional[_Union[Tokens, _Mapping]] = ..., reserved: _Optional[_Union[Reserved, _Mapping]] = ..., leased: _Optional[_Union[Leased, _Mapping]] = ..., pulled: _Optional[_Union[Pulled, _Mapping]] = ..., lease_ended: _Optional[_Union[LeaseEnded, _Mapping]] = ..., flushed: _Optional[_Union[Flushed, _Mapping]] = ..., refused: _Optional[_Union[Refused, _Mapping]] = ..., failed: _Optional[_Union[Failed, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., preprocessed: _Optional[_Union[Preprocessed, _Mapping]] = ..., image_wanted: _Optional[_Union[ImageWanted, _Mapping]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids", "min_new_tokens", "repetition_penalty", "frequency_penalty", "presence_penalty", "bias_tokens", "bias_values", "grammar", "logprobs", "max_draft_tokens", "logprobs_after_temperature")
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    BIAS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BIAS_VALUES_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_AFTER_TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    min_new_tokens: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    bias_tokens: _containers.RepeatedScalarFieldContainer[int]
    bias_values: _containers.RepeatedScalarFieldContainer[float]
    grammar: str
    logprobs: int
    max_draft_tokens: int
    logprobs_after_temperature: bool
    def __init__(self, max_new_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., min_new_tokens: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., bias_tokens: _Optional[_Iterable[int]] = ..., bias_values: _Optional[_Iterable[float]] = ..., grammar: _Optional[str] = ..., logprobs: _Optional[int] = ..., max_draft_tokens: _Optional[int] = ..., logprobs_after_temperature: _Optional[bool] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("tokens", "prompt_len", "sampling", "echo_from", "cache_salt", "parallel_samples_id", "trace", "client", "generation_prompt_len", "images")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ECHO_FROM_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_SAMPLES_ID_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_len: int
    sampling: Sampling
    echo_from: int
    cache_salt: str
    parallel_samples_id: str
    trace: str
    client: str
    generation_prompt_len: int
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., prompt_len: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., echo_from: _Optional[int] = ..., cache_salt: _Optional[str] = ..., parallel_samples_id: _Optional[str] = ..., trace: _Optional[str] = ..., client: _Optional[str] = ..., generation_prompt_len: _Optional[int] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("key", "start", "end", "columns")
    KEY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    key: str
    start: int
    end: int
    columns: int
    def __init__(self, key: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class ImageFile(_message.Message):
    __slots__ = ("data", "low_detail")
    DATA_FIELD_NUMBER: _ClassVar[int]
    LOW_DETAIL_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    low_detail: bool
    def __init__(self, data: _Optional[bytes] = ..., low_detail: _Optional[bool] = ...) -> None: ...

class Logprob(_message.Message):
    __slots__ = ("logprob", "top_tokens", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Endpoint(_message.Message):
    __slots__ = ("transport", "host", "boot_id", "metadata")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    transport: str
    host: str
    boot_id: str
    metadata: bytes
    def __init__(self, transport: _Optional[str] = ..., host: _Optional[str] = ..., boot_id: _Optional[str] = ..., metadata: _Optional[bytes] = ...) -> None: ...

class StatePages(_message.Message):
    __slots__ = ("position", "pages")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    position: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class KvTransfer(_message.Message):
    __slots__ = ("source", "pages", "first_token", "first_page", "states")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    source: Endpoint
    pages: _containers.RepeatedScalarFieldContainer[int]
    first_token: int
    first_page: int
    states: _containers.RepeatedCompositeFieldContainer[StatePages]
    def __init__(self, source: _Optional[_Union[Endpoint, _Mapping]] = ..., pages: _Optional[_Iterable[int]] = ..., first_token: _Optional[int] = ..., first_page: _Optional[int] = ..., states: _Optional[_Iterable[_Union[StatePages, _Mapping]]] = ...) -> None: ...

class Generate(_message.Message):
    __slots__ = ("id", "request")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    id: str
    request: Request
    def __init__(self, id: _Optional[str] = ..., request: _Optional[_Union[Request, _Mapping]] = ...) -> None: ...

class Prefill(_message.Message):
    __slots__ = ("id", "request")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    id: str
    request: Request
    def __init__(self, id: _Optional[str] = ..., request: _Optional[_Union[Request, _Mapping]] = ...) -> None: ...

class Reserve(_message.Message):
    __slots__ = ("id", "request")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    id: str
    request: Request
    def __init__(self, id: _Optional[str] = ..., request: _Optional[_Union[Request, _Mapping]] = ...) -> None: ...

class Compute(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("id", "source")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    id: str
    source: Endpoint
    def __init__(self, id: _Optional[str] = ..., source: _Optional[_Union[Endpoint, _Mapping]] = ...) -> None: ...

class Pull(_message.Message):
    __slots__ = ("id", "kv_transfer")
    ID_FIELD_NUMBER: _ClassVar[int]
    KV_TRANSFER_FIELD_NUMBER: _ClassVar[int]
    id: str
    kv_transfer: KvTransfer
    def __init__(self, id: _Optional[str] = ..., kv_transfer: _Optional[_Union[KvTransfer, _Mapping]] = ...) -> None: ...

class Renew(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class EndLease(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Confirm(_message.Message):
    __slots__ = ("id", "intact")
    ID_FIELD_NUMBER: _ClassVar[int]
    INTACT_FIELD_NUMBER: _ClassVar[int]
    id: str
    intact: bool
    def __init__(self, id: _Optional[str] = ..., intact: _Optional[bool] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Flush(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Preprocess(_message.Message):
    __slots__ = ("id", "key", "file")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    id: str
    key: str
    file: ImageFile
    def __init__(self, id: _Optional[str] = ..., key: _Optional[str] = ..., file: _Optional[_Union[ImageFile, _Mapping]] = ...) -> None: ...

class ImageSent(_message.Message):
    __slots__ = ("id", "key", "file")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    id: str
    key: str
    file: ImageFile
    def __init__(self, id: _Optional[str] = ..., key: _Optional[str] = ..., file: _Optional[_Union[ImageFile, _Mapping]] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("id", "tokens", "num_draft_tokens", "cached_tokens", "finished", "queued_seconds", "token_logprobs", "echoed")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    QUEUED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ECHOED_FIELD_NUMBER: _ClassVar[int]
    id: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    num_draft_tokens: int
    cached_tokens: int
    finished: bool
    queued_seconds: float
    token_logprobs: _containers.RepeatedCompositeFieldContainer[Logprob]
    echoed: _containers.RepeatedCompositeFieldContainer[Logprob]
    def __init__(self, id: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., num_draft_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., finished: _Optional[bool] = ..., queued_seconds: _Optional[float] = ..., token_logprobs: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ..., echoed: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ...) -> None: ...

class Reserved(_message.Message):
    __slots__ = ("id", "cached_tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: str
    cached_tokens: int
    def __init__(self, id: _Optional[str] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class Leased(_message.Message):
    __slots__ = ("id", "pages", "seconds", "first_page", "states")
    ID_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_PAGE_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    id: str
    pages: _containers.RepeatedScalarFieldContainer[int]
    seconds: float
    first_page: int
    states: _containers.RepeatedCompositeFieldContainer[StatePages]
    def __init__(self, id: _Optional[str] = ..., pages: _Optional[_Iterable[int]] = ..., seconds: _Optional[float] = ..., first_page: _Optional[int] = ..., states: _Optional[_Iterable[_Union[StatePages, _Mapping]]] = ...) -> None: ...

class Pulled(_message.Message):
    __slots__ = ("id", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    error: str
    def __init__(self, id: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class LeaseEnded(_message.Message):
    __slots__ = ("id", "intact")
    ID_FIELD_NUMBER: _ClassVar[int]
    INTACT_FIELD_NUMBER: _ClassVar[int]
    id: str
    intact: bool
    def __init__(self, id: _Optional[str] = ..., intact: _Optional[bool] = ...) -> None: ...

class Flushed(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Preprocessed(_message.Message):
    __slots__ = ("id", "text", "columns")
    ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    id: str
    text: str
    columns: int
    def __init__(self, id: _Optional[str] = ..., text: _Optional[str] = ..., columns: _Optional[int] = ...) -> None: ...

class ImageWanted(_message.Message):
    __slots__ = ("id", "key")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    id: str
    key: str
    def __init__(self, id: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class Refused(_message.Message):
    __slots__ = ("id", "field", "problem")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    id: str
    field: str
    problem: str
    def __init__(self, id: _Optional[str] = ..., field: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class Failed(_message.Message):
    __slots__ = ("id", "problem")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    id: str
    problem: str
    def __init__(self, id: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("id", "state")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    id: str
    state: str
    def __init__(self, id: _Optional[str] = ..., state: _Optional[str] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("protocol", "dtype", "config", "weights", "tokenizer", "page_size", "drafter", "draft_weights", "transport", "page_layout")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    DRAFT_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    PAGE_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    dtype: str
    config: str
    weights: str
    tokenizer: str
    page_size: int
    drafter: str
    draft_weights: str
    transport: str
    page_layout: str
    def __init__(self, protocol: _Optional[int] = ..., dtype: _Optional[str] = ..., config: _Optional[str] = ..., weights: _Optional[str] = ..., tokenizer: _Optional[str] = ..., page_size: _Optional[int] = ..., drafter: _Optional[str] = ..., draft_weights: _Optional[str] = ..., transport: _Optional[str] = ..., page_layout: _Optional[str] = ...) -> None: ...

class TierInfo(_message.Message):
    __slots__ = ("name", "tokens", "shared_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SHARED_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    tokens: int
    shared_id: str
    def __init__(self, name: _Optional[str] = ..., tokens: _Optional[int] = ..., shared_id: _Optional[str] = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("role", "fingerprint", "endpoint", "model_name", "model_path", "tokenizer_path", "vocab_size", "context_length", "pool_tokens", "launch_role", "pool_pages", "has_logprobs_after_temperature", "max_running_requests", "takes_images", "role_reason", "tiers")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_PATH_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    POOL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_ROLE_FIELD_NUMBER: _ClassVar[int]
    POOL_PAGES_FIELD_NUMBER: _ClassVar[int]
    HAS_LOGPROBS_AFTER_TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TAKES_IMAGES_FIELD_NUMBER: _ClassVar[int]
    ROLE_REASON_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    role: str
    fingerprint: Fingerprint
    endpoint: Endpoint
    model_name: str
    model_path: str
    tokenizer_path: str
    vocab_size: int
    context_length: int
    pool_tokens: int
    launch_role: str
    pool_pages: int
    has_logprobs_after_temperature: bool
    max_running_requests: int
    takes_images: bool
    role_reason: str
    tiers: _containers.RepeatedCompositeFieldContainer[TierInfo]
    def __init__(self, role: _Optional[str] = ..., fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., endpoint: _Optional[_Union[Endpoint, _Mapping]] = ..., model_name: _Optional[str] = ..., model_path: _Optional[str] = ..., tokenizer_path: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., pool_tokens: _Optional[int] = ..., launch_role: _Optional[str] = ..., pool_pages: _Optional[int] = ..., has_logprobs_after_temperature: _Optional[bool] = ..., max_running_requests: _Optional[int] = ..., takes_images: _Optional[bool] = ..., role_reason: _Optional[str] = ..., tiers: _Optional[_Iterable[_Union[TierInfo, _Mapping]]] = ...) -> None: ...

class TextAssets(_message.Message):
    __slots__ = ("tokenizer_json", "chat_template", "special_tokens_json", "eos_token_ids", "sampling_defaults_json", "tool_format", "image_placeholder")
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_JSON_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_JSON_FIELD_NUMBER: _ClassVar[int]
    TOOL_FORMAT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    tokenizer_json: str
    chat_template: str
    special_tokens_json: str
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling_defaults_json: str
    tool_format: str
    image_placeholder: str
    def __init__(self, tokenizer_json: _Optional[str] = ..., chat_template: _Optional[str] = ..., special_tokens_json: _Optional[str] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., sampling_defaults_json: _Optional[str] = ..., tool_format: _Optional[str] = ..., image_placeholder: _Optional[str] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("state", "speculation", "role")
    STATE_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    state: str
    speculation: str
    role: str
    def __init__(self, state: _Optional[str] = ..., speculation: _Optional[str] = ..., role: _Optional[str] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("step", "balancer", "role", "reason")
    STEP_FIELD_NUMBER: _ClassVar[int]
    BALANCER_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    step: str
    balancer: str
    role: str
    reason: str
    def __init__(self, step: _Optional[str] = ..., balancer: _Optional[str] = ..., role: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Acceptance(_message.Message):
    __slots__ = ("drafter", "depth", "reached", "accepted")
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    drafter: str
    depth: int
    reached: int
    accepted: int
    def __init__(self, drafter: _Optional[str] = ..., depth: _Optional[int] = ..., reached: _Optional[int] = ..., accepted: _Optional[int] = ...) -> None: ...

class TierStats(_message.Message):
    __slots__ = ("name", "used_bytes", "capacity_bytes", "read_tokens", "written_bytes", "damaged_entries", "problem")
    NAME_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    READ_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    used_bytes: int
    capacity_bytes: int
    read_tokens: int
    written_bytes: int
    damaged_entries: int
    problem: str
    def __init__(self, name: _Optional[str] = ..., used_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ..., read_tokens: _Optional[int] = ..., written_bytes: _Optional[int] = ..., damaged_entries: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class WorkerStats(_message.Message):
    __slots__ = ("free_pages", "cached_pages", "held_pages", "running_requests", "queued_requests", "handoff_bytes", "handoff_failures", "preemptions", "decode_steps", "decode_tokens", "stalled_pages", "queued_tokens", "prompt_tokens", "cached_tokens", "handoff_seconds", "verified_guesses", "draft_depth", "guesses_per_request", "cost_error", "speculating", "step_counts", "step_seconds", "acceptance", "request_ids", "recomputed_tokens", "kernel_fallbacks", "expert_imbalance", "encoded_images", "encode_seconds", "work_seconds", "stream_seconds", "role", "state", "claimed_by", "tiers")
    FREE_PAGES_FIELD_NUMBER: _ClassVar[int]
    CACHED_PAGES_FIELD_NUMBER: _ClassVar[int]
    HELD_PAGES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_BYTES_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FAILURES_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    DECODE_STEPS_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STALLED_PAGES_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_GUESSES_FIELD_NUMBER: _ClassVar[int]
    DRAFT_DEPTH_FIELD_NUMBER: _ClassVar[int]
    GUESSES_PER_REQUEST_FIELD_NUMBER: _ClassVar[int]
    COST_ERROR_FIELD_NUMBER: _ClassVar[int]
    SPECULATING_FIELD_NUMBER: _ClassVar[int]
    STEP_COUNTS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_IMBALANCE_FIELD_NUMBER: _ClassVar[int]
    ENCODED_IMAGES_FIELD_NUMBER: _ClassVar[int]
    ENCODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STREAM_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_BY_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    free_pages: int
    cached_pages: int
    held_pages: int
    running_requests: int
    queued_requests: int
    handoff_bytes: int
    handoff_failures: int
    preemptions: int
    decode_steps: int
    decode_tokens: int
    stalled_pages: int
    queued_tokens: int
    prompt_tokens: int
    cached_tokens: int
    handoff_seconds: float
    verified_guesses: int
    draft_depth: int
    guesses_per_request: float
    cost_error: float
    speculating: bool
    step_counts: _containers.RepeatedScalarFieldContainer[int]
    step_seconds: float
    acceptance: _containers.RepeatedCompositeFieldContainer[Acceptance]
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    recomputed_tokens: int
    kernel_fallbacks: _containers.RepeatedScalarFieldContainer[str]
    expert_imbalance: _containers.RepeatedScalarFieldContainer[float]
    encoded_images: int
    encode_seconds: float
    work_seconds: float
    stream_seconds: float
    role: str
    state: str
    claimed_by: str
    tiers: _containers.RepeatedCompositeFieldContainer[TierStats]
    def __init__(self, free_pages: _Optional[int] = ..., cached_pages: _Optional[int] = ..., held_pages: _Optional[int] = ..., running_requests: _Optional[int] = ..., queued_requests: _Optional[int] = ..., handoff_bytes: _Optional[int] = ..., handoff_failures: _Optional[int] = ..., preemptions: _Optional[int] = ..., decode_steps: _Optional[int] = ..., decode_tokens: _Optional[int] = ..., stalled_pages: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., handoff_seconds: _Optional[float] = ..., verified_guesses: _Optional[int] = ..., draft_depth: _Optional[int] = ..., guesses_per_request: _Optional[float] = ..., cost_error: _Optional[float] = ..., speculating: _Optional[bool] = ..., step_counts: _Optional[_Iterable[int]] = ..., step_seconds: _Optional[float] = ..., acceptance: _Optional[_Iterable[_Union[Acceptance, _Mapping]]] = ..., request_ids: _Optional[_Iterable[str]] = ..., recomputed_tokens: _Optional[int] = ..., kernel_fallbacks: _Optional[_Iterable[str]] = ..., expert_imbalance: _Optional[_Iterable[float]] = ..., encoded_images: _Optional[int] = ..., encode_seconds: _Optional[float] = ..., work_seconds: _Optional[float] = ..., stream_seconds: _Optional[float] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., claimed_by: _Optional[str] = ..., tiers: _Optional[_Iterable[_Union[TierStats, _Mapping]]] = ...) -> None: ...
