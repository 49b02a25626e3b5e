"""What a worker spends on drawing a Stream's batch, with and without `split_draws`: python benchmarks/stream.py

The stream is the prior of the `pfn` task. Times are one rank's, beside a lone worker's draw of the whole batch.
"""

import statistics
import time
from dataclasses import replace

import torch

from trainables.data.parts import Fold
from trainables.tasks.pfn import Pfn
from trainables.training.feed import Feed
from trainables.training.settings import TrainSettings


def draw_ms(stream, rows, workers):
    feed = Feed(Fold(stream, {}), TrainSettings(batch_size=rows), seed=0, rank=0, ranks=workers, min_rows=1)
    times = []
    for step in range(15):
        started = time.process_time()
        feed[step]
        times.append(1000 * (time.process_time() - started))
    return statistics.median(times)


def main():
    torch.set_num_threads(1)
    stream = Pfn(prior="calendar").data()
    for rows in (64, 640):
        print(f"{rows} rows, one worker: {draw_ms(stream, rows, 1):.1f} ms")
        for workers in (2, 8):
            whole, split = (draw_ms(replace(stream, split_draws=split), rows, workers) for split in (False, True))
            print(f"{rows} rows, {workers} workers: {whole:.1f} ms each, and {split:.1f} ms with split_draws")


if __name__ == "__main__":
    main()
