"""The sweep as a Ray Tune experiment: its searcher, its schedulers and its trainable."""
