"""Everything that touches Ray. Nothing else imports it.

opening, connection   starting an embedded Ray or joining one; `reaper` ends what the embedded one leaves behind
machine               the cores, memory and GPUs that this process may use
pool                  a sweep's stages on Ray, and how many slots it gets
tune/                 a stage as a Tune experiment
slots/                the warm TorchTrainers that run the jobs, and their queue
shipping/             sending code and data to other machines, and a sweep as a Ray job
slurm/                a sweep as a Slurm job
"""
