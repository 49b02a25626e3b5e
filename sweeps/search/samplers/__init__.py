"""Choosing the values of the next trial."""
