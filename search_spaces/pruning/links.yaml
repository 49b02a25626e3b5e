# The task's own groups, a tenth more at each level.
structure: groups
schedule: linear
rate: 0.1
