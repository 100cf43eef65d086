"""Does the trial on a stand-in judge rightly which Hugging Face models keep packed documents apart?

    python -m benchmarks.documents [FAMILY ...]

For every causal-LM family of the installed transformers, it compares the verdict with a tiny real model on longer rows.
"""

import sys
import warnings
from collections import defaultdict
from functools import partial

import torch
import transformers

from composer_ext.errors import ComposerExtError
from composer_ext.train.models.hf_documents import WAYS, Way, find_way, positions_in_documents
from composer_ext.train.models.hf_weights import without_weights
from tests.algorithm.families import FAMILIES, tiny_model
from tests.train.models.small import each_alone, tokens, with_documents

BATCH = with_documents({"input_ids": tokens(samples=3)["input_ids"]})


def works(model: torch.nn.Module, way: Way, alone: torch.Tensor) -> bool:
    inputs = {"input_ids": BATCH["input_ids"], "position_ids": positions_in_documents(BATCH["sequence_id"])}
    try:
        packed = model(**way.inputs(inputs, BATCH["sequence_id"])).logits
    except Exception:
        return False
    return bool((packed - alone).norm() < 1e-5 * alone.norm())


def verdict(family: str) -> str:
    try:
        config = tiny_model(family).config
        config.use_cache = config.get_text_config().use_cache = False
        construct = partial(transformers.AutoModelForCausalLM.from_config, config)
        without_weights(construct)
        model = construct().eval()
        alone = each_alone(lambda ids: model(input_ids=ids).logits, BATCH)
    except Exception:
        return "can't be built tiny, or on meta"
    try:
        way = find_way(construct)
    except ComposerExtError:
        return "refused, though a way works" if any(works(model, way, alone) for way in WAYS) else "rightly refused"
    return "rightly accepted" if works(model, way, alone) else "WRONGLY ACCEPTED"


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    families = defaultdict(list)
    with torch.no_grad():
        for family in sys.argv[1:] or FAMILIES:
            families[verdict(family)].append(family)
    print(f"transformers {transformers.__version__}")
    for name, members in sorted(families.items()):
        print(f"{name} ({len(members)}): {' '.join(members)}")
    return int("WRONGLY ACCEPTED" in families)


if __name__ == "__main__":
    sys.exit(main())
