"""Masks, criteria, channel removal and export."""
