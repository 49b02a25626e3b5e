"""Bringing the user's code and data to other machines."""
