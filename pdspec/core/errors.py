"""The errors that reach a user as a plain message, without a traceback."""


class PdspecError(Exception):
    pass


class ConfigError(PdspecError):
    """A flag, file or checkpoint that cannot be served. Raised at launch."""


class RequestError(PdspecError):
    """A request that can never be served as it stands."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class ContextLengthError(RequestError):
    """A prompt that leaves no room for a response. Client libraries know it by two of its phrases."""

    def __init__(self, field: str, max_len: int, num_tokens: int | None = None) -> None:
        """`num_tokens` is None where the prompt was too long to be worth counting."""
        size = "" if num_tokens is None else f" ({num_tokens} tokens)"
        excess = f"the input{size} is longer than the model's context length ({max_len} tokens) allows"
        super().__init__(field, f"the prompt is too long: {excess}")


class ImageError(PdspecError):
    """A file that cannot be served as an image. The message follows the name of its part."""


class OverloadedError(PdspecError):
    """A queue is full. The same request may succeed later."""


class UnavailableError(PdspecError):
    """No worker can serve the request, or its worker was lost."""


class DeadlineError(PdspecError):
    """A request ran out of the time that the server allows."""


class OwnDeadlineError(DeadlineError):
    """A request ran out of the time that it had set itself."""


class GenerationError(PdspecError):
    """A worker could not go on with a request, and no other would."""


class TransferError(PdspecError):
    """Pages could not be read from a peer."""
