"""Rules on batch sizes and paths."""

import shlex
from collections.abc import Iterator

from composer_ext.environment.facts import Facts
from composer_ext.environment.findings import Finding
from composer_ext.environment.run_spec import RunSpec


def batch_sizes(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if job.global_batch is None:
        return
    ranks = max(facts.world_size // job.context_degree, 1)
    sharing = "ranks" if job.context_degree == 1 else "context-parallel groups"
    per_rank, left_over = divmod(job.global_batch, ranks)
    if left_over:
        message = f"global_train_batch_size {job.global_batch} does not divide among {ranks} {sharing}."
        yield Finding("batch-size", "error", message, f"Set global_train_batch_size={(per_rank + 1) * ranks}.")
    elif job.microbatch and per_rank > job.microbatch and per_rank % job.microbatch:
        even = max(size for size in range(1, min(job.microbatch, 2**16)) if per_rank % size == 0)
        message = (
            f"Each rank's batch of {per_rank} does not divide into microbatches of {job.microbatch}. "
            "The last is smaller, which wastes time, and compiled blocks compile again for it."
        )
        yield Finding("batch-size", "warning", message, f"Set `device_train_microbatch_size={even}`.")


def paths(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    for key, fault in facts.path_faults.items():
        if key == "save_folder":
            yield Finding("save-path", "error", f"{key}: {fault}", "Choose another with `save_folder=PATH`.")
        else:
            fix = f"Correct it with {shlex.quote(f'{key}=PATH')}."
            yield Finding("load-path" if key == "load_path" else "data-path", "error", f"{key}: {fault}", fix)
