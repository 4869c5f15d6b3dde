"""Finds a model's files, and reads its weights and its tokenizer."""
