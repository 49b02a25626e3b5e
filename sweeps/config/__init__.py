"""From a space file and overrides to checked settings."""
