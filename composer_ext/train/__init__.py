"""From a config to a Composer Trainer, and running it."""
