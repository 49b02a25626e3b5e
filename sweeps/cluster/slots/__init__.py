"""Slots: long-lived TorchTrainers whose workers run one job after another."""
