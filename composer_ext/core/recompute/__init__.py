"""Find the blocks, choose what to recompute, and route it through a checkpoint and the compiler."""
