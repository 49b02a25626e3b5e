"""The probe. A sweep puts this folder on a script's `PYTHONPATH`, so it must hold nothing else."""
