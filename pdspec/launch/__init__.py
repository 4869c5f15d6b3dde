"""Flags and processes. The only reader of argv and the environment."""
