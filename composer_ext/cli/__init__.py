"""The `composer-ext` command."""
