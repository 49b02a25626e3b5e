"""What scripts and functions share: their `args`, and hearing the reports of a loop that is the user's own."""
