"""What one block does on a GPU, counted on a machine that has none. `python -m benchmarks.counts --help`."""
