"""Composer's private name that a scheduler needs."""

from composer.optim.scheduler import _convert_time

# Its own schedulers read `0.1dur` and epochs through this, and ours must round as they do.
convert_time = _convert_time
