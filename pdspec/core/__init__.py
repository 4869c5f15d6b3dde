"""Frozen records, configs and errors that every other package shares."""
