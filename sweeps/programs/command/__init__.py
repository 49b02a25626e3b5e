"""Any command that trains, such as a shell script or `python -m package.train`."""
