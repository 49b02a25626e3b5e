"""Loading a saved model and applying it to new inputs."""

WEIGHTS = {"best": "model.safetensors", "pruned": "model.sparse.safetensors"}
"""The file that each exported model is loaded from, by its folder."""
