"""A model apart from its training: weight files, adapters, masks and removed channels."""
