"""scripts/install.py. Nothing is installed yet when it runs, so all that it imports uses the standard library alone."""
