"""What a slot does with a job. Plain PyTorch, so that it also runs without Ray."""
