"""A language model's script, whose globals are overridden by `--name=value`, and keep their types."""

import sys
from ast import literal_eval

learning_rate = 6e-4
bias = True
max_iters = 30
for word in sys.argv[1:]:
    name, text = word[2:].split("=")
    assert type(literal_eval(text)) is type(globals()[name])
    exec(f"{name} = {text}")

for iter_num in range(max_iters + 1):
    loss = round(4 - learning_rate * iter_num + bias, 4)
    if iter_num % 10 == 0:
        print(f"step {iter_num}: train loss {loss - 0.1:.4f}, val loss {loss:.4f}")
        with open("truth.txt", "a") as truth:
            print(loss, file=truth)
    print(f"iter {iter_num}: loss {loss:.4f}, time 3.10ms")
