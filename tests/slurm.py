"""What srun gives its tasks. As a program, a stand-in for srun: two tasks on loopback, in this process's group."""

import os
import signal
import subprocess
import sys
from itertools import dropwhile, groupby


def task_environments(tasks_per_node, hosts):
    runs = [(count, len(list(nodes))) for count, nodes in groupby(tasks_per_node)]
    step = {
        "SLURM_JOB_ID": "4242",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": hosts,
        "SLURM_STEP_NUM_TASKS": str(sum(tasks_per_node)),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(f"{count}(x{n})" if n > 1 else str(count) for count, n in runs),
    }
    places = [(node, local) for node, count in enumerate(tasks_per_node) for local in range(count)]
    return [
        step | {"SLURM_PROCID": str(task), "SLURM_NODEID": str(node), "SLURM_LOCALID": str(local)}
        for task, (node, local) in enumerate(places)
    ]


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: None)
    command = list(dropwhile(lambda argument: argument.startswith("-"), sys.argv[1:]))
    tasks = [subprocess.Popen(command, env=os.environ | own) for own in task_environments([1, 1], "127.0.0.[1,1]")]
    sys.exit(max(128 - status if status < 0 else status for status in [task.wait() for task in tasks]))
