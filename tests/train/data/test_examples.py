"""Which tokens of a row are learnt. The expected texts are written by hand from the templates."""

import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext.core.validation import validate
from composer_ext.train.config.data import LoaderConfig
from composer_ext.train.data.build import warn_if_not_held_out
from composer_ext.train.data.example_file import ExampleFile
from tests.expect import raises, refuses, warns
from tests.train.data.chats import (
    GEMMA,
    LLAMA,
    QWEN,
    VOCABULARY,
    chat,
    finetuning,
    marked,
    save_chat_tokenizer,
    write_rows,
)
from tests.train.data.loaders import KEPT, batches, write_mds
from tests.train.models.small_hf import build, config_of

pytestmark = pytest.mark.filterwarnings("error::composer_ext.errors.ComposerExtWarning")

NO = -100
TWO_ANSWERS = chat("France?", "<think>hm</think>Paris ", "And Italy?", "Rome", system=" Be brief ")
LLAMA_START = "<s>01 Jan 2025<|start|>system<|end|>\n\nBe brief<|eot|><|start|>user<|end|>\n\nFrance?<|eot|>"
LLAMA_ASKS = "<|start|>assistant<|end|>\n\n"
QWEN_START = "<|im_start|>system\n Be brief <|im_end|>\n<|im_start|>user\nFrance?<|im_end|>\n<|im_start|>assistant\n"
BY_HAND = {
    LLAMA: [
        f"{LLAMA_START}{LLAMA_ASKS}[<think>hm</think>Paris<|eot|>]"
        f"<|start|>user<|end|>\n\nAnd Italy?<|eot|>{LLAMA_ASKS}[Rome<|eot|>]"
    ],
    QWEN: [
        f"{QWEN_START}[<think>hm</think>Paris <|im_end|>]",
        f"{QWEN_START}Paris <|im_end|>\n<|im_start|>user\nAnd Italy?<|im_end|>\n"
        "<|im_start|>assistant\n[<think></think>Rome<|im_end|>]",
    ],
    GEMMA: [
        "<s><turn>user\nBe brief\n\nFrance?</turn>\n<turn>model\n[<think>hm</think>Paris</turn>]\n"
        "<turn>user\nAnd Italy?</turn>\n<turn>model\n[Rome</turn>]"
    ],
}


@pytest.fixture
def examples(tmp_path):
    """The marked samples of some rows. Without a template, the tokenizer is `bytes`."""

    def read(rows, template=None, **settings):
        folder = template and save_chat_tokenizer(tmp_path / "tokenizer", template)
        path = write_rows(tmp_path / "a.jsonl", rows)
        return marked(finetuning(path, tokenizer=folder or "bytes", **settings), folder)

    return read


@pytest.mark.parametrize("template", BY_HAND, ids=["llama", "qwen", "gemma"])
def test_the_chat_loss_is_the_one_worked_out_by_hand(tmp_path, template):
    folder = save_chat_tokenizer(tmp_path / "model", template)
    plain = AutoModelForCausalLM.from_config(config_of("llama", vocab_size=VOCABULARY, initializer_range=0.5))
    plain.save_pretrained(folder)
    tokenizer, losses = AutoTokenizer.from_pretrained(folder), []
    for text in BY_HAND[template]:
        parts = [tokenizer.encode(part, add_special_tokens=False) for part in re.split(r"[][]", text)]
        ids = torch.tensor([token for part in parts for token in part])
        is_answer = torch.tensor([at % 2 == 1 for at, part in enumerate(parts) for _ in part])
        logits = plain(ids[None]).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[is_answer[1:]])

    path = write_rows(tmp_path / "a.jsonl", [TWO_ANSWERS])
    spec = finetuning(path, tokenizer=folder, batch=len(losses), target_responses="all")
    assert marked(spec, folder) == BY_HAND[template]
    (batch,) = batches(spec)
    torch.testing.assert_close(build(folder)(batch)["loss"], torch.cat(losses).mean(), rtol=1e-5, atol=0)
    assert spec.get_num_tokens_in_batch(batch, "loss_generating") == len(torch.cat(losses))

    only_last = re.sub(r"\[([^]]*)\](?=.*\[)", r"\1", BY_HAND[template][-1], flags=re.DOTALL)
    assert marked(finetuning(path, tokenizer=folder), folder) == [only_last]


@pytest.mark.slow
def test_a_real_template_gives_the_ids_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, path = (
        AutoTokenizer.from_pretrained(name),
        write_rows(tmp_path / "a.jsonl", [chat("a?", "é!", "b", "c")]),
    )
    (batch,) = batches(finetuning(path, tokenizer=name, vocab_size=len(tokenizer), target_responses="all"))
    expected = tokenizer.apply_chat_template(chat("a?", "é!", "b", "c")["messages"], return_dict=True)["input_ids"]
    assert batch["input_ids"][0, : batch["lengths"][0]].tolist() == expected[:-1]  # Less the last newline.
    assert tokenizer.decode(batch["labels"][batch["labels"] != NO]) == "é!<|im_end|>c<|im_end|>"


def test_a_template_with_no_token_that_ends_an_answer(examples):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    # The space before Paris is in the same token as its first letters.
    assert examples([chat("a", "Paris", "b", "!")], template, target_responses="all") == [
        "user: a\nassistant:[ Paris\n</s>]",
        "user: a\nassistant: Paris\nuser: b\nassistant: [!\n</s>]",
    ]


def test_the_ways_to_write_a_conversation(examples):
    question, answer = chat("a", "b")["messages"]
    rows = [
        chat("a", "b") | {"id": 1, "prompt": "a"},
        chat("a", "b", "a question with no answer yet"),
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"prompt": [question], "completion": [answer]},
        {"messages": [question | {"role": "User"}, answer | {"role": " ASSISTANT"}]},
        {"messages": [question | {"content": [{"type": "text", "text": "a"}]}, answer | {"tool_calls": None}]},
        {"messages": [question, answer, question, answer | {"weight": 0}]},
    ]
    expected = "<s><turn>user\na</turn>\n<turn>model\n[b</turn>]"
    assert examples(rows, GEMMA, target_responses="all") == [expected] * len(rows)
    assert examples([{"dialog": [question, answer]}], GEMMA, preprocessing_fn={"messages": "dialog"}) == [expected]


def test_a_system_column_is_the_system_turn_of_a_chat_that_has_none(examples):
    rows = [chat("a", "b") | {"system": "Be brief"}, chat("a", "b", system="Be brief") | {"system": "Be brief"}]
    assert examples(rows, GEMMA) == ["<s><turn>user\nBe brief\n\na</turn>\n<turn>model\n[b</turn>]"] * 2


@pytest.mark.parametrize(
    ("row", "extra"),
    [
        ({"prompt": "a", "response": "b"}, {"system": "Be brief"}),
        ({"prompt": "a", "response": "b"}, {"tools": [{"name": "f"}]}),
        (chat("a", "b", system="Be brief"), {"system": "Other"}),
        (chat("a", "b", "c"), {"completion": "d"}),
        (chat("a", "b", "yes or no?"), {"completion": "yes"}),
        (chat("a", "yes", "c"), {"response": "yes"}),
        (chat("a", "b"), {"tools": '[{"name": "f"}]'}),
    ],
)
def test_a_column_that_does_not_reach_the_model_is_reported(examples, row, extra):
    without = examples([row, row], GEMMA)
    with warns("columns-unused", "line 2"):
        assert examples([row, row | extra], GEMMA) == without


def test_columns_that_are_empty_or_repeat_the_text_are_not_reported(examples):
    rows = [
        {"prompt": "Be brief. a", "response": "b", "system": "Be brief.\n", "tools": "[]"},
        chat("a", "b") | {"prompt": "a", "response": " b", "system": "", "tools": []},
    ]
    assert examples(rows, GEMMA) == ["<s>Be brief. a[b</s>]", "<s><turn>user\na</turn>\n<turn>model\n[b</turn>]"]


def test_tools_and_their_calls_reach_the_template(examples):
    template = "{{ tools[0].name }}{% for m in messages %} {{ m.content or m.tool_calls[0].name }}</s>{% endfor %}"
    messages = [*chat("a")["messages"], {"role": "assistant", "content": None, "tool_calls": [{"name": "g"}]}]
    rows = [{"messages": messages, "tools": tools} for tools in ([{"name": "f"}], '[{"name": "f"}]')]
    assert examples(rows, template) == ["f a</s>[ g</s>]"] * 2
    with raises("row-not-example", naming="tool_calls"):
        examples(rows, GEMMA)


def test_prompts_and_ready_ids(examples):
    rows = [
        {"prompt": "ab", "response": "cd"},
        {"prompt": "", "completion": "cd"},
        {"input_ids": [97, 98, 99, 100], "labels": [97, NO, 99, NO]},
        {"input_ids": [0, 97, 98, 0], "labels": [0, 97, 98, 0], "attention_mask": [0, 1, 1, 0]},
    ]
    assert examples(rows) == ["ab[cd\0]", "c[d\0]", "ab[c]", "a[b]"]
    assert examples(rows[:2], GEMMA) == ["<s>ab[cd</s>]", "<s>[cd</s>]"]
    assert examples([{"q": "a", "prompt": "b"}], preprocessing_fn={"prompt": "q", "response": "prompt"}) == ["a[b\0]"]


def test_naming_some_columns_keeps_those_that_go_with_them(examples):
    template = "{{ tools[0].name if tools }}{% for m in messages %} {{ m.content }}</s>{% endfor %}"
    row = {"dialog": chat("a", "b")["messages"], "system": "s", "tools": [{"name": "f"}], "own": [{"name": "g"}]}
    assert examples([row], template, preprocessing_fn={"messages": "dialog"}) == ["f s</s> a</s>[ b</s>]"]
    renamed = {"messages": "dialog", "tools": "own"}
    assert examples([row], template, preprocessing_fn=renamed) == ["g s</s> a</s>[ b</s>]"]
    assert examples([{"system": row["dialog"]}], template, preprocessing_fn={"messages": "system"}) == [
        " a</s>[ b</s>]"
    ]
    padded = {"ids": [0, 97, 98, 0], "attention_mask": [0, 1, 1, 0]}
    assert examples([padded], preprocessing_fn={"input_ids": "ids", "labels": "ids"}) == ["a[b]"]


def test_target_prompts(examples):
    rows = [{"prompt": "ab", "response": "c"}, {"prompt": "abc", "response": "d"}]
    assert examples(rows, target_prompts="all") == ["a[bc\0]", "a[bcd\0]"]
    assert examples(rows, target_prompts="length>=3") == ["ab[c\0]", "a[bcd\0]"]
    assert examples([chat("a", "b", "c", "d")], GEMMA, target_prompts="all") == [
        "<s>[<turn>user\na</turn>\n<turn>model\n]b</turn>[\n<turn>user\nc</turn>\n<turn>model\nd</turn>]"
    ]


def test_the_shards_of_llm_foundrys_converter(tmp_path):
    turns = [{"input_ids": [97], "labels": [98]}, {"input_ids": [99], "labels": [100]}]
    old = {"input_ids": np.array([97, 98]).tobytes(), "labels": np.array([99]).tobytes()}
    ready = {"input_ids": np.array([97, 98]), "labels": np.array([NO, 98])}
    for number, (row, kind, expected) in enumerate(
        [
            ({"turns": turns}, "json", "a[b]c[d\0]"),
            (old, "bytes", "ab[c\0]"),
            (ready, "ndarray:int64", "a[b]"),
            ({"prompt": "a", "response": "b"}, "str", "a[b\0]"),
        ]
    ):
        remote = write_mds(tmp_path / str(number), [row], dict.fromkeys(row, kind))
        assert marked(finetuning(remote=str(remote), target_responses="all")) == [expected]


def test_rows_that_are_left_out_or_cut_are_counted_in_every_run(tmp_path, capsys):
    folder = save_chat_tokenizer(tmp_path / "tokenizer", GEMMA)
    rows = [chat("a", "b"), chat("a"), chat("a", " "), chat("#" * 40, "b"), chat("a", "#" * 40), chat(*"abcd")]
    path = write_rows(tmp_path / "a.jsonl", rows)
    for _ in range(2):  # The second time, from the cache.
        with (
            warns("answers-missing", f"2 of the 6 rows of {path} (the first: {path}, line 2)"),
            warns("answers-cut-off", f"1 of the 6 rows of {path} (the first: {path}, line 4)"),
            warns("answers-cut-short", f"1 of the 6 rows of {path} (the first: {path}, line 5)"),
        ):
            assert len(marked(finetuning(path, tokenizer=folder, length=32), folder)) == 3
    said = capsys.readouterr().err
    assert (said.count("Tokenizing " + str(path)), said.count("target_responses: all")) == (1, 2)
    with raises("data-empty", naming="max_seq_len"):
        finetuning(path, tokenizer=folder, length=4)


@pytest.mark.parametrize(
    ("row", "naming"),
    [
        ({"question": "a", "answer": "b"}, "preprocessing_fn"),
        ({"prompt": "a", "response": None}, "['response']"),
        ({"prompt": "a", "response": 7}, "7"),
        ({"prompt": "a", "response": "\ud83d"}, "ud83d"),
        ({"messages": "hello"}, "hello"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "bot"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ({"messages": chat("a", "b")["messages"][1:]}, "begins"),
        ({"messages": chat("a")["messages"] + chat("a", "b")["messages"]}, "Roles must alternate"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, NO]}, "shifted"),
        ({"input_ids": [1, 2.5], "labels": [1, 2]}, "2.5"),
        ({"input_ids": [1, 2**70], "labels": [1, 2]}, str(2**70)),
    ],
)
def test_a_bad_row_gets_its_file_and_line(examples, row, naming):
    with raises("row-not-example", naming) as caught:
        examples([chat("a", "b"), row], GEMMA)
    assert "a.jsonl, line 2" in caught.value.problem


def test_templates_and_ids_that_cannot_serve(examples):
    with raises("chat-template-missing"):
        examples([chat("a", "b")])
    with raises("row-not-example", naming="<think>"):
        examples([chat("a", "b")], GEMMA.replace("model\n{% endif", "model\n<think>{% endif"))
    with raises("token-beyond-vocabulary", naming="1000"):
        examples([{"input_ids": [1, 1000], "labels": [1, 1000]}])


def test_data_without_splits_is_divided(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "?", "response": str(number)} for number in range(1, 21)])
    train, held_out = finetuning(path, split="train"), finetuning(path, split="val", train=False)
    warn_if_not_held_out(train, held_out)
    assert marked(held_out) == ["?[10\0]", "?[20\0]"]
    assert sorted(marked(train) + marked(held_out)) == sorted(marked(finetuning(path)))
    with warns("eval-overlaps-training"):
        warn_if_not_held_out(finetuning(path), held_out)


@pytest.mark.parametrize(
    ("name", "dataset", "key"),
    [
        ("text", {"packing_ratio": "auto"}, "packing_ratio"),
        ("text", {"hf_name": "b"}, "hf_name"),
        ("text", {"hf_kwargs": {"name": "b"}}, "hf_kwargs"),
        ("text", {"reader": "streaming", "shuffle_algo": "py9"}, "shuffle_algo"),
        ("finetuning", {"eos_token_id": 0}, "eos_token_id"),
        ("finetuning", {"packing_ratio": 0.5}, "packing_ratio"),
        ("finetuning", {"target_prompts": "length>5"}, "target_prompts"),
        ("finetuning", {"decoder_only_format": False}, "decoder_only_format"),
        ("finetuning", {"preprocessing_fn": "module:function"}, "preprocessing_fn"),
        (
            "finetuning",
            {"local": None, "hf_name": "b", "hf_kwargs": {"trust_remote_code": 1}},
            "hf_kwargs.trust_remote_code",
        ),
    ],
)
def test_wrong_settings(name, dataset, key):
    with refuses(f"dataset.{key}"):
        validate(LoaderConfig, {"name": name, "dataset": {"local": "a", **dataset}})


def test_llm_foundrys_other_keys(examples):
    rows = [{"prompt": "a", "response": "b"}]
    assert examples(rows, decoder_only_format=True, allow_pad_trimming=False, safe_load=True, packing_ratio=1)
    with warns("key-unused", naming="allow_pad_trimming"):
        examples(rows, allow_pad_trimming=True)


def test_a_version_1_cache_opens():
    file = ExampleFile(KEPT / "version-1.examples")
    assert [[part.tolist() for part in file[index]] for index in range(len(file))] == [
        [[5, 70000, 7, 8, 9], [0, 1, 0, 0, 1], [1, 0, 1, 0, 0]],
        [[1, 2, 3, 4], [0, 0, 1, 1], [1, 0, 0, 0]],
    ]
    assert (file.largest_id, file.summary.notes) == (70000, {"no answer": [1, "a.jsonl, line 4"]})
