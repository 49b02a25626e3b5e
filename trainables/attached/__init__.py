"""What `attach` does inside a script's process, once a sweep has given it an order.

order      what the sweep wants of this run, and the answer
session    the one model that a process holds
watch      what every kind of run has
calls      which calls of a module validate that model, or a copy of it
training   a run that trains: its masks, and the weights of each validation
scoring    a run that only scores given weights or a file, and records the model's inputs
original   whether the model still computes what it did at `attach`
recorded   those inputs as a task, which the pruner and the exporters then work on
loading    giving the script's own instance a level's shapes and weights
"""
