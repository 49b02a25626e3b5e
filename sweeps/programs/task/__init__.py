"""A task: the user gives a model, data and a loss, and the sweep owns the training loop."""
