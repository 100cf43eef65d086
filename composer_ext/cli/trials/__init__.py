"""Short real runs that answer a question about a YAML: probe, rehearse, compare."""
