"""What a sweep does, and in which order: check, search, confirm, export and prune."""
