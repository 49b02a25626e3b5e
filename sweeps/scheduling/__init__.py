"""What the stages run on: jobs, trials, chains of levels, the disk and steering. Nothing here imports Ray."""
