"""Built-in tasks, written as a user would write them. Spaces name them; nothing imports them."""
