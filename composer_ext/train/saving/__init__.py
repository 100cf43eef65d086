"""Checkpoints that survive a crash, and resuming from them."""
