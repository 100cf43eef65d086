"""Expect one of our errors or warnings by its id. `naming` is a name or value from the input, never wording."""

import re
from contextlib import contextmanager

import pytest

from composer_ext.errors import ComposerExtError, ComposerExtWarning


@contextmanager
def raises(id, naming=""):
    with pytest.raises(ComposerExtError) as caught:
        yield caught
    assert caught.value.id == id, str(caught.value)
    assert naming in str(caught.value)


@contextmanager
def refuses(*keys, naming=""):
    """A settings error for exactly these dotted keys."""
    with raises("settings", naming) as caught:
        yield caught
    assert {key for key, _ in caught.value.problems} == set(keys)


def warns(id, naming=""):
    return pytest.warns(ComposerExtWarning, match=rf"(?s){re.escape(naming)}.*\[{id}\]$")
