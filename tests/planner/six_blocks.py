"""A GPT of six blocks on 8 GPUs, with the sizes that sanketpurandare/scyther, PR 10, plans for."""

from composer_ext.optim.build import build_optimizer
from composer_ext.parallel.layout import RankLayout
from composer_ext.planner.hardware import Hardware
from composer_ext.planner.planner import Planner
from composer_ext.planner.workload import workload_for
from composer_ext.train.config.load import load_config
from composer_ext.train.context import run_context
from composer_ext.train.models.build import build_model

BUDGET = int(2.5 * 2**30)
# It gives no memory bandwidth or launch time. These two are what the planner assumes of an H100.
HARDWARE = Hardware("GPU", True, 26.7e12, 26.7e12, 2.68e12, 100.2 * 2**30, 0.0108e-3, 3e-6, reserve=0)
OVERRIDES = [
    "model.d_model=3072",
    "model.n_heads=12",
    "model.vocab_size=8192",
    "model.loss_fn=torch_crossentropy",
    "max_seq_len=512",
    "global_train_batch_size=16",
    "device_train_microbatch_size=2",
    "precision=fp32",
    "algorithms.fp8_ckpt.fp8.backend=none",
    "optimizer=null",
    "optimizer={name: decoupled_sgdw, lr: 1.0e-4}",
]


def planner(blocks=6):
    config = load_config("mpt-3b", [*OVERRIDES, f"model.n_layers={blocks}"])
    model = build_model(config.model, meta=True)
    optimizers = [build_optimizer(config.optimizer, model)]
    context = run_context(config, RankLayout.of(config.fsdp_config, 8, 8))
    return Planner(workload_for(context, config.fp8_ckpt, model, optimizers, HARDWARE), config.fp8_ckpt)
