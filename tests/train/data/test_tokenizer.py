"""Our tokens against transformers', and the identity that token caches are kept under."""

import hashlib
import json
import pickle
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from composer_ext.compat.hf import IS_5
from composer_ext.train.config.data import TokenizerConfig
from composer_ext.train.data.tokenizer import build_tokenizer
from tests.expect import raises, warns
from tests.train.data.loaders import save_tokenizer

TEXT = "The <s> tag <new> opens  a text of more than sixteen tokens, which the saved tokenizer would cut short."
NEW = {"300": {"content": "<new>", "special": True}}
SETTINGS = {
    "plain": {},
    "no bos": {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "unk_token": "<s>", "add_bos_token": False},
    "special tokens as text": {"split_special_tokens": True},
    "added token": {"added_tokens_decoder": NEW},
}


def saved(folder, **settings):
    path = save_tokenizer(folder, bos=True) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(folder)


def ids(tokenizer):
    return [*tokenizer.opening, *tokenizer.encode([TEXT])[0].tolist(), *tokenizer.closing]


def first_release(name, eos_token_id):
    """Its identity and its ids: it read tokenizer.json alone."""
    backend = tokenizers.Tokenizer.from_file(name)
    backend.no_truncation()
    backend.no_padding()
    return hashlib.sha256(f"{eos_token_id} {backend.to_str()}".encode()).hexdigest(), backend.encode(TEXT).ids


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_the_tokens_are_transformers_and_a_cache_is_kept_only_for_the_same(tmp_path, monkeypatch, settings):
    config = TokenizerConfig(name=saved(tmp_path, **settings))
    ours, expected = build_tokenizer(config), AutoTokenizer.from_pretrained(tmp_path)(TEXT)["input_ids"]
    assert ids(ours) == ids(pickle.loads(pickle.dumps(ours))) == expected
    ours.pretrained(TEXT, truncation=True, max_length=2)
    assert ids(ours) == expected
    identity, old_ids = first_release(str(tmp_path / "tokenizer.json"), 1)
    assert (ours.identity == identity) == (expected == old_ids)
    # transformers 5 itself ignores `add_bos_token` beside a tokenizer.json.
    assert (expected == old_ids) == (not settings or ("add_bos_token" in settings and IS_5))

    monkeypatch.setitem(sys.modules, "transformers", None)
    if settings:
        with raises("extra-missing", "--extras hf"):
            build_tokenizer(config)
    else:
        alone = build_tokenizer(config)
        assert (alone.identity, ids(alone), alone.pretrained) == (identity, expected, None)


def test_a_tokenizer_with_code_of_its_own_is_read_from_its_file(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    name = saved(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    with warns("tokenizer-class-unused", "Own"):
        assert ids(build_tokenizer(TokenizerConfig(name=name))) == first_release(f"{name}/tokenizer.json", 1)[1]


def test_a_class_that_splits_text_otherwise_than_the_file_is_reported(tmp_path):
    name = saved(tmp_path, tokenizer_class="GPT2TokenizerFast", add_prefix_space=True)
    with warns("tokenizer-rebuilt", "GPT2Tokenizer"):
        ours = build_tokenizer(TokenizerConfig(name=name))
    assert ids(ours) == AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    saved(tmp_path)
    assert ids(ours) != ids(build_tokenizer(TokenizerConfig(name=name)))


@pytest.mark.slow
def test_a_published_tokenizer_keeps_its_caches():
    from huggingface_hub import hf_hub_download

    name = "openai-community/gpt2"
    ours = build_tokenizer(TokenizerConfig(name=name))
    assert (ours.identity, ids(ours)) == first_release(hf_hub_download(name, "tokenizer.json"), ours.eos_token_id)
