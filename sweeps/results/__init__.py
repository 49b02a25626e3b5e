"""The results folder, which is the only record of a sweep: its typed records, writing them, and locks."""
