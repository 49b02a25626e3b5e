"""The files that a user takes away, and the check that each has the score that was reported."""
