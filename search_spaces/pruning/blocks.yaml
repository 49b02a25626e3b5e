# Two of every four weights, the pattern that sparse tensor cores run.
structure: blocks
schedule: oneshot
