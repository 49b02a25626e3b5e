"""A sweep as a Slurm job.

controller   asking Slurm, through its own commands
submission   checking the sweep, and its batch script
following    showing the job's log, and stopping it
allocation   inside the job: one Ray on all its nodes, and requeueing at the time limit
node         what each node but the first runs
"""
