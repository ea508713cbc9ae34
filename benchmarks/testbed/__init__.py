"""What the benchmarks and the tests share: a pool of ranks, tiny models, and the comparison with one process."""
