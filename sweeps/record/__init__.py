"""The results folder, which is the truth, and what is made from it: the MLflow mirror and the report."""
