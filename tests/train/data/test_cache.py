import errno
import multiprocessing
import os
import signal
import tracemalloc

import pytest

from composer_ext.train.data import tokens as tokens_module
from composer_ext.train.data.corpus import file_corpus
from composer_ext.train.data.tokenizer import ByteTokenizer
from composer_ext.train.data.tokens import TokenFile
from tests.expect import raises
from tests.train.data.loaders import KEPT, PROSE, all_ids, save_tokenizer

VERSION_1 = KEPT / "version-1.tokens"


def cached_tokens(files, tokenizer):
    return tokens_module.cached_tokens(file_corpus("text", files), tokenizer)


class Counting(ByteTokenizer):
    calls = 0

    def encode(self, texts):
        self.calls += 1
        return super().encode(texts)


class Killed(Counting):
    def encode(self, texts):
        if self.calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(texts)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPOSER_EXT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("first text")
    return tmp_path / "a.txt"


def test_text_is_tokenized_once_and_again_when_it_changes(cache, text):
    tokenizer = Counting()
    old = cached_tokens([text], tokenizer)
    assert cached_tokens([text], tokenizer).identity == old.identity
    assert tokenizer.calls == 1
    before = text.stat()
    while text.stat().st_ctime_ns == before.st_ctime_ns:
        text.write_text("other text")
        os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_tokens([text], tokenizer)[:].tobytes() == b"other text\0"
    assert old[:].tobytes() == b"first text\0", "a running job keeps its tokens"
    assert len(list(cache.glob("*.tokens"))) == 1


def test_a_changed_tokenizer_is_noticed(tmp_path):
    (tmp_path / "a.txt").write_text(PROSE, encoding="utf-8")
    small = all_ids(tmp_path / "a.txt", tokenizer=save_tokenizer(tmp_path / "tokenizer", 260))
    large = all_ids(tmp_path / "a.txt", tokenizer=save_tokenizer(tmp_path / "tokenizer", 300))
    assert len(large) < len(small)


def test_a_kill_while_tokenizing_leaves_nothing_to_clean_up(cache, text):
    text.write_text("word " * 500_000)
    process = multiprocessing.get_context("fork").Process(target=cached_tokens, args=([text], Killed()))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert next(cache.glob("*.partial")).stat().st_size > 10**5
    assert cached_tokens([text], ByteTokenizer())[:].tobytes() == text.read_bytes()[:-1] + b"\0"
    assert not list(cache.glob("*.partial"))


@pytest.mark.parametrize("kept", [0, 30, 515])
def test_a_damaged_cache_is_made_again(cache, text, kept):
    cached_tokens([text], ByteTokenizer())
    os.truncate(next(cache.glob("*.tokens")), kept)
    assert cached_tokens([text], ByteTokenizer())[:].tobytes() == b"first text\0"


def test_a_full_disk(cache, text, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with raises("cache-unwritable", naming="No space left"):
        cached_tokens([text], ByteTokenizer())
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_a_whole_cache_is_used_in_a_read_only_folder(cache, text, monkeypatch):
    cached_tokens([text], ByteTokenizer())
    next(cache.glob("*.lock")).unlink()
    real_open = os.open

    def read_only(path, flags, *mode):  # Permissions would not stop root.
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, flags, *mode)

    monkeypatch.setattr(os, "open", read_only)
    assert cached_tokens([text], ByteTokenizer())[:].tobytes() == b"first text\0"
    text.write_text("a longer text")
    with raises("cache-unwritable", naming="Read-only"):
        cached_tokens([text], ByteTokenizer())


def test_a_cache_in_nobodys_home_folder(text, monkeypatch):
    monkeypatch.setenv("COMPOSER_EXT_CACHE", "~nouser/cache")
    with raises("cache-unwritable", naming="~nouser"):
        cached_tokens([text], ByteTokenizer())


def test_a_version_1_cache_opens():
    tokens = TokenFile(VERSION_1)
    assert (tokens[:].tolist(), tokens[2:4].tolist(), tokens.largest_id) == ([5, 300, 50256, 7, 0], [50256, 7], 50256)


def test_a_newer_cache_is_refused(cache, text):
    cached_tokens([text], ByteTokenizer())
    path = next(cache.glob("*.tokens"))
    path.write_bytes(path.read_bytes().replace(b'"version": 1', b'"version": 9'))
    with raises("newer-format"):
        cached_tokens([text], ByteTokenizer())


def test_a_file_of_one_long_line_is_never_held_whole(cache, text):
    text.write_text("word " * 2**23)
    tracemalloc.start()
    count = len(cached_tokens([text], ByteTokenizer()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == text.stat().st_size
    assert peak < count / 2
