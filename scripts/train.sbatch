#!/bin/bash
# Train until done, over as many allocations as it takes:
#
#     sbatch scripts/train.sbatch yamls/mpt-3b.yaml run_name=my-run save_folder=/shared/my-run
#
# Give sbatch your own partition, account and sizes, or edit them here. Start one task for each GPU.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The tasks get SIGUSR1 five minutes before the time limit. That must cover one step and one save.
#SBATCH --signal=USR1@300

# scancel and preemption send SIGTERM to this script too. It stays until the tasks have saved.
trap : TERM

# When a task ends, the others get a minute to end by themselves, so that srun's status is theirs.
srun --kill-on-bad-exit=0 --wait=60 composer-ext train "$@" autoresume=true
status=$?

# 138 means that SIGUSR1 stopped the run. After SIGTERM, SLURM requeues a preempted job, and not a cancelled one.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
