"""What a worker is asked to generate."""

from dataclasses import dataclass

from pdspec.core.images import Image

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True, slots=True)
class Sampling:
    """The bias applies first, then the penalties, the grammar, the temperature, and the three filters."""

    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # a signed 64-bit number
    stop_token_ids: tuple[int, ...] = ()
    min_new_tokens: int = 0  # before which no stop token is sampled
    repetition_penalty: float = 1.0  # for tokens of the prompt or the response
    frequency_penalty: float = 0.0  # this and the next are for tokens of the response
    presence_penalty: float = 0.0
    bias_tokens: tuple[int, ...] = ()
    bias_values: tuple[float, ...] = ()
    grammar: str = ""  # in llguidance's form
    logprobs: int = -1  # how many top logprobs to give beside each token's own; -1 for no logprobs
    max_draft_tokens: int = 63  # in one step; 0 turns speculation off
    logprobs_after_temperature: bool = False  # of generated tokens; a prompt's are always raw

    @property
    def logprob_temperature(self) -> float:
        """What the logits are divided by for the logprobs of generated tokens. A greedy request's are raw."""
        if self.logprobs_after_temperature and self.temperature > 0:
            return self.temperature
        return 1.0

    @property
    def penalised(self) -> bool:
        """Whether it has any penalty, or a logit bias."""
        has_penalty = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        return bool(has_penalty or self.bias_tokens)


@dataclass(frozen=True, slots=True)
class Request:
    """The first `prompt_len` of `tokens` are the prompt, and the rest were generated earlier."""

    tokens: tuple[int, ...]
    prompt_len: int
    sampling: Sampling
    echo_from: int = 0  # the first position of the prompt whose logprob is wanted; 0 for none
    cache_salt: str = ""  # requests share pages and n-grams only with those of the same salt
    # Names the parallel samples of one prompt, which share its pages even without a prefix cache.
    parallel_samples_id: str = ""
    trace: str = ""  # a W3C traceparent
    # Whose load this is part of. Clients that wait take turns, and the largest is refused first.
    client: str = ""
    # At most how many of the prompt's last tokens open the response, and so may differ in the next turn's history.
    generation_prompt_len: int = 0
    images: tuple[Image, ...] = ()  # in the order of the prompt

    @property
    def max_len(self) -> int:
        return self.prompt_len + self.sampling.max_new_tokens


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's logprob and the likeliest tokens at its position, from the model's own logits."""

    logprob: float
    top_tokens: tuple[int, ...]
    top_logprobs: tuple[float, ...]
