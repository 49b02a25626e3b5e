"""Starting Ray, the Tune experiment and the TorchTrainer slots. Nothing else imports Ray."""
