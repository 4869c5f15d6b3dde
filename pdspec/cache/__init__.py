"""The kinds of state that layers keep, and the pages that hold it."""
