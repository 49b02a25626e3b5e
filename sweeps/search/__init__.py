"""Samplers, stopping rules and statistics. Nothing here reads or writes a file."""
