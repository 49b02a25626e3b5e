"""Loading a saved model and applying it to new inputs."""
