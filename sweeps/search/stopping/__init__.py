"""Choosing which trials go on training."""
