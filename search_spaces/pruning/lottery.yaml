# The lottery-ticket experiment: rewind to the first weights after each cut, with both controls.
rate: 0.2
after: rewind_weights
controls: [random, reinit]
