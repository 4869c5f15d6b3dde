"""Moves pages from one worker's pool to another's."""
