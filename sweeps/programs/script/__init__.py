"""A Python script, which runs in a process of its own."""
