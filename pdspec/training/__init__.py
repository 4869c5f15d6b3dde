"""Trains draft heads, and checks them."""
