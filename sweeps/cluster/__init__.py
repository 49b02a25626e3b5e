"""Everything that touches Ray. Nothing else imports it.

opening, connection   starting an embedded Ray or joining one; `reaper` ends what the embedded one leaves behind
pool                  a sweep's stages on Ray, and how many slots it gets
tune/                 a stage as a Tune experiment
slots/                the warm TorchTrainers that run the jobs, and their queue
shipping/             sending code and data to other machines, and `sweeps submit`
"""
