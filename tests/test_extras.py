import sys

import pytest
import yaml

from composer_ext.cli.main import main
from composer_ext.train.config.load import SHIPPED


@pytest.mark.parametrize(
    ("package", "extra", "arguments"),
    [
        ("matplotlib", "plot", ["plan", "quickstart", "--plot", "plan.png"]),
        ("transformers", "hf", ["train", "hf.yaml"]),
    ],
)
def test_a_missing_extra_names_its_install_command(package, extra, arguments, tmp_path, monkeypatch, capsys):
    settings = yaml.safe_load((SHIPPED / "quickstart.yaml").read_text("utf-8")) | {"algorithms": {}}
    settings["model"] = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(tmp_path)}
    (tmp_path / "hf.yaml").write_text(yaml.safe_dump(settings))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    assert f"scripts/install.py --extras {extra}" in capsys.readouterr().err
