"""The Optuna study, stopping rules, finalists and pruning experiments. Nothing here needs Ray."""
