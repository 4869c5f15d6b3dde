"""Stop strings: what is held back, and what it costs."""

import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from pdspec.text.stops import StopMatcher


@settings(max_examples=300)
@given(
    pieces=st.lists(st.text("ab猫", min_size=1, max_size=4), max_size=12),
    stops=st.lists(st.text("ab猫", min_size=2, max_size=6), max_size=6).map(tuple),
)
def test_exactly_the_longest_tail_that_begins_a_stop_is_held(pieces, stops):
    matcher = StopMatcher(stops, keep_stop=False)
    text = shown = ""
    for piece in pieces:
        text += piece
        safe, found = matcher.push(piece)
        shown += safe
        if matches := [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]:
            _, start, stop = min(matches)
            assert (shown, found) == (text[:start], stop)
            return
        tails = (text[start:] for start in range(len(text)))
        held = next((tail for tail in tails if any(stop.startswith(tail) for stop in stops)), "")
        assert (shown + held, matcher.held, found) == (text, held, None)


def count_calls(stops, text):
    """Of functions, built-in ones included, to set up and to match a character at a time."""
    calls = []
    sys.setprofile(lambda frame, event, argument: event in ("call", "c_call") and calls.append(event))
    try:
        matcher = StopMatcher(stops, keep_stop=False)
        for character in text:
            matcher.push(character)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_the_cost_follows_the_text_and_not_the_stops():
    # One stop keeps a thousand characters held, and each of those could begin any of the others.
    stops = ("a" * 1023 + "b", *(f"a{number}".ljust(1024, "a") for number in range(63)))
    text = ("a" * 1500 + "c") * 2
    assert count_calls(stops, text) < 30 * len(text)
