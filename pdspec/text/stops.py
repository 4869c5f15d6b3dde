"""Finds stop strings in text that comes a piece at a time."""

from bisect import bisect_left


class StopMatcher:
    """Passes text through, holding back any tail that could yet turn out to begin a stop.

    A character is tried once as the end of a stop, and ruled out once as the start of one. So the cost follows the
    length of the text, however long the stops are and however much is held, and there are no tables to build.
    """

    def __init__(self, stops: tuple[str, ...], keep_stop: bool) -> None:
        self.held = ""  # the longest tail of the text that begins a stop
        self._stops = tuple(sorted(stops))
        self._firsts = "".join([stop[0] for stop in stops])
        self._lasts = "".join([stop[-1] for stop in stops])
        self._keep_stop = keep_stop

    def push(self, text: str) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop that ended it: the first to end, and of those the longest."""
        if not self._stops:
            return text, None
        seen = len(self.held)
        text = self.held + text
        for end in range(seen + 1, len(text) + 1):
            if text[end - 1] in self._lasts and text.endswith(self._stops, 0, end):
                stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self.held = ""
                if self._keep_stop:
                    return text[:end], stop
                return text[: end - len(stop)], stop
        safe = 0
        while safe < len(text):
            if text[safe] in self._firsts and self._begins_stop(text[safe:]):
                break
            safe += 1
        self.held = text[safe:]
        return text[:safe], None

    def _begins_stop(self, tail: str) -> bool:
        """In sorted order, the stops that begin with `tail` come straight after it."""
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)


class Stops:
    """Finds stops in the text that is shown, and also with any skipped special token that a stop spells out."""

    def __init__(self, stops: tuple[str, ...], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._shown = StopMatcher(stops, keep_stop)
        # The rest is used only once a token has been skipped.
        self._full: StopMatcher | None = None
        self._is_shown: list[bool] = []  # for each character that `_full` has not passed
        self._withheld = ""  # what `_shown` has passed meanwhile

    def push(self, text: str, skipped: bool = False) -> tuple[str, str | None]:
        """As `StopMatcher.push`."""
        if not (self._full or skipped):
            return self._shown.push(text)
        if skipped and not any(text in stop for stop in self._stops):
            return "", None
        if not self._full:
            self._full = StopMatcher(self._stops, self._keep_stop)
            self._full.held = self._shown.held
            self._is_shown = [True] * len(self._shown.held)
        shown_text = "" if skipped else text
        unsent = self._withheld + self._shown.held + shown_text
        self._is_shown += [not skipped] * len(text)

        passed, stop = self._full.push(text)
        del self._is_shown[: len(passed)]
        num_safe = len(unsent) - sum(self._is_shown)
        if stop is not None:
            return unsent[:num_safe], stop

        passed, stop = self._shown.push(shown_text)
        passed = self._withheld + passed
        if stop is not None:
            return passed, stop
        self._withheld = passed[num_safe:]
        return passed[:num_safe], None

    def flush(self) -> str:
        """What is held, now that no more text can follow it."""
        held = self._withheld + self._shown.held
        self._withheld = self._shown.held = ""
        self._full = None
        return held
