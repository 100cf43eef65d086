"""The environment check of a whole YAML, before Composer is imported."""
