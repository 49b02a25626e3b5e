"""A Python function, which is called in the slot's own process."""
