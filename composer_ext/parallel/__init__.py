"""Sharding on torch's FSDP2, from `fsdp_config`."""
