"""Copying the results folder to MLflow. Nothing else imports MLflow."""
