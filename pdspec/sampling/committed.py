"""The matcher that follows a request's generated tokens, and alone decides whether its grammar fails."""

from pdspec.sampling.matcher import Allowance, Grammar


class Committed:
    """What a mask costs llguidance depends on all that its lexer has done before.

    So this lexer is shared with nothing, and always does the same: one mask, then one token.
    Whether it fails then depends only on the grammar and the tokens. When it does, a new matcher
    with more fuel tries again, and only that one's failure ends the request.
    """

    def __init__(self, grammar: Grammar, allowance: Allowance) -> None:
        self.tokens: list[int] = []
        self._grammar = grammar
        self._allowance = allowance
        self._matcher = grammar.compile(allowance.committed)
        self._renew_at: int | None = None  # the token count at which a retry matcher is replaced
        self.mask = self._matcher.mask()  # for the next token; None from a failure on

    @property
    def error(self) -> str:
        return self._matcher.error

    def advance(self, token: int) -> None:
        self.tokens.append(token)
        if self.mask is None:
            return
        self.mask = None
        if len(self.tokens) != self._renew_at:
            self._matcher.consume(token)
            self.mask = self._matcher.mask()
        if self.mask is None:
            self._retry()

    def _retry(self) -> None:
        self._grammar.slow = True  # with this much fuel, one token may take long
        self._matcher = self._grammar.compile(self._allowance.retry, self.tokens)
        self._renew_at = len(self.tokens) + self._allowance.retry_masks
        self.mask = self._matcher.mask()
