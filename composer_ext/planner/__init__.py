"""Choose sharding and checkpointing for a memory budget: trace, price, solve, confirm."""
