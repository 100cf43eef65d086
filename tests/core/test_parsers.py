"""Selectors, globs and sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from composer_ext.core.selectors import match_globs, select, to_selector
from composer_ext.core.sizes import format_size, parse_size
from composer_ext.errors import ComposerExtError
from tests.expect import raises

NAMES = ["blocks.0.attn.out_proj", "blocks.0.ffn.up_proj", "blocks.10.ffn.up_proj", "experts[1].gate"]


@pytest.mark.parametrize(
    ("selector", "picked"),
    [
        ("all", range(6)),
        (True, range(6)),
        ("off", []),
        (False, []),
        ("first-0", []),
        (3, [3]),
        ("First-2", [0, 1]),
        ("first-9", range(6)),
        ("last-2", [4, 5]),
        ("middle-3", [1, 2, 3]),
        ("range-2-4", [2, 3]),
        ("first-1, last-1", [0, 5]),
        (["range-1-3", 2, 5], [1, 2, 5]),
    ],
)
def test_selectors(selector, picked):
    assert select(selector, 6) == set(picked)


@pytest.mark.parametrize(
    ("selector", "id", "naming"),
    [
        ("frist-2", "selector-invalid", "`first-N`"),
        (-1, "selector-invalid", "-1"),
        (1.5, "selector-invalid", "1.5"),
        (6, "selector-empty", "6"),
        ("range-3-3", "selector-empty", "range-3-3"),
    ],
)
def test_wrong_selectors(selector, id, naming):
    with raises(id, naming):
        select(selector, 6)


def typed(*pieces):
    return st.text() | st.lists(st.sampled_from(pieces) | st.integers(0, 10**20).map(str), max_size=5).map("".join)


TERMS = typed("all", "none", "first-", "last-", "middle-", "range-", "-", ",", " ", "²", "٣") | st.integers()


@given(TERMS | st.lists(TERMS) | st.none() | st.floats() | st.dictionaries(TERMS, TERMS), st.integers(1, 64))
def test_any_selector_gives_blocks_that_exist_or_our_error(selector, count):
    try:
        assert select(selector, count) <= set(range(count))
    except ComposerExtError as error:
        assert error.problem and error.fix


@given(st.sampled_from(["first", "middle", "last"]), st.integers(0, 70), st.integers(1, 64))
def test_a_count_picks_that_many_blocks(kind, size, count):
    assert len(select(f"{kind}-{size}", count)) == min(size, count)


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_any_blocks_have_a_selector_that_picks_them(mask):
    indices = {index for index, picked in enumerate(mask) if picked}
    assert select(to_selector(indices, len(mask)), len(mask)) == indices


def test_globs_match_from_any_dot_and_take_brackets_as_they_are():
    assert match_globs(["up_proj"], NAMES, "exclude") == set(NAMES[1:3])
    assert match_globs(["0.*"], NAMES, "exclude") == set(NAMES[:2])
    assert match_globs(["experts[1].*"], NAMES, "exclude") == {NAMES[3]}
    with raises("glob-unmatched", naming="`out_proj`"):
        match_globs(["up_proj", "outproj"], NAMES, "exclude")


@pytest.mark.parametrize(
    ("text", "size"), [("70GB", 70 * 10**9), ("70 GiB", 70 * 2**30), (" 1.5tib", 3 * 2**39), ("512b", 512)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", [70, "70G", "0GB", "-1GB", "1,5GB", "GB", None])
def test_wrong_sizes(text):
    with raises("size-invalid", naming=str(text)):
        parse_size(text)


@given(typed("GB", "GiB", "mb", "b", ".", " ", "e", "-", "nan", "²") | st.floats() | st.integers())
def test_any_size_gives_bytes_or_our_error(text):
    try:
        size = parse_size(text)
    except ComposerExtError as error:
        assert error.problem and error.fix
    else:
        assert type(size) is int and size > 0


@given(st.integers(2**24, 2**50))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)
