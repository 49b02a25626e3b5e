"""A model as a file that runs without its code: writing it, scoring it and timing it."""
