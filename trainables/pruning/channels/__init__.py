"""Removing whole channels and attention heads: trace which ones belong together, choose, cut, and check."""
