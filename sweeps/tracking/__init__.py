"""Copying the results folder to MLflow. Nothing else imports MLflow.

The driver (`launch`, `starting`) runs a `process`, whose `mirror` turns records into `views` and writes them as `runs`
in the `store`. The `registry` adds the models, and `links` spares copies of their files.
"""
