"""The shipped YAMLs for Hugging Face models, and the manual's three commands. Those need the Hub, or its cache."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from composer_ext.train.config.load import load_config
from composer_ext.train.models.build import build_model
from composer_ext.train.preflight.paths import path_faults
from tests.published_models import overrides_for
from tests.train.data.chats import GEMMA, finetuning, marked, save_chat_tokenizer

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_three_commands_fine_tune_export_and_answer():
    page = (ROOT / "docs/finetuning.md").read_text("utf-8")
    [script] = re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)
    answer = json.loads((ROOT / "yamls/chats.jsonl").read_text().splitlines()[0])["messages"][-1]["content"]
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    done = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "emulated" in done.stderr
    assert done.stdout.splitlines()[-1] == answer and f"`{answer}`" in page


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b", "chat-lora", "smollm2-135m"])
def test_a_shipped_yaml_has_fp8_on_and_no_idle_key(name):
    config = load_config(name, ["variables.model=mine", "variables.data_local=my data"])
    assert config.fp8_ckpt.fp8.backend == "te" and not list(config.ignored())
    assert config.model.pretrained_model_name_or_path == config.tokenizer.name == "mine"
    assert {loader.dataset.local for loader in (config.train_loader, *config.eval_loaders)} == {"my data"}


def test_the_laptop_yaml_finds_its_chats_from_any_folder(tmp_path):
    config, tokenizer = load_config("smollm2-135m"), save_chat_tokenizer(tmp_path / "tokenizer", GEMMA)
    assert not path_faults(config)
    texts = marked(finetuning(config.train_loader.dataset.local, tokenizer=tokenizer, length=256), tokenizer)
    assert len(texts) == 4 and "[It trains language models in FP8.</turn>]" in texts[0]


def test_the_published_sizes_give_an_8b_model(tmp_path):
    model = build_model(load_config("qwen3-8b", overrides_for("qwen3-8b", tmp_path)).model, meta=True)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9, 1) == 8.2
