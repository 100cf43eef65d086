"""The start-up comparison on transformers' causal language models, each with its default config.

Some of those configs don't run at any size, and encoders such as BERT are not causal by default.

python -m benchmarks.hf_families [FAMILY ...]
"""

import logging
import sys
import time
import warnings
from collections import defaultdict
from tempfile import TemporaryDirectory

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from composer_ext.errors import ComposerExtWarning, first_line
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.hf_comparison import choose_path
from composer_ext.train.models.hf_config import load_config

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
SIZES = {"llama": LLAMA_70B | {"num_attention_heads": 64, "num_key_value_heads": 8}}


def outcome(family: str) -> tuple[str, float]:
    with TemporaryDirectory() as folder:
        config = AutoConfig.for_model(family, **SIZES.get(family, {}))
        if hasattr(config, "output_router_logits"):
            config.output_router_logits = True
        config.save_pretrained(folder)
        settings = HFConfig(pretrained_model_name_or_path=folder, pretrained=False)
        config = load_config(settings)
    _ = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # Imports the family's code, as any run must.
    start = time.process_time()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ComposerExtWarning)
        text = choose_path(settings, config).not_fused or "fused"
    notes = (str(warning.message).rpartition(" ")[2] for warning in warned)
    return " ".join((text, *notes)), time.process_time() - start


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    families, seconds = defaultdict(list), {}
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            text, seconds[family] = outcome(family)
        except Exception as error:
            text = f"stops: {getattr(error, 'id', None) or first_line(error)[:100]}"
        families[text].append(family)
    for text, names in sorted(families.items()):
        print(f"{len(names):3} {text}: {' '.join(names)}")
    ordered = sorted(seconds, key=seconds.__getitem__)
    shown = [ordered[len(ordered) // 2], *ordered[-5:], *(SIZES.keys() & seconds.keys())]
    print("CPU seconds (the median, the slowest, Llama 70B):", *(f"{name} {seconds[name]:.2f}" for name in shown))


if __name__ == "__main__":
    main()
