"""Checkpoints that survive a crash or a preemption, and resuming from them."""
