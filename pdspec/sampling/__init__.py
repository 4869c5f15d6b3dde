"""Sampling beyond temperature and filters: logit bias, penalties, logprobs and grammars."""
