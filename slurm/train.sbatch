#!/bin/bash
# One run on nodes x GPUs, with one task per GPU. It takes the arguments of `cpn train`:
#   sbatch --nodes=4 slurm/train.sbatch -s neurips22.json -i /data/cells
#SBATCH --job-name=cpn-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

script_directory="${CPN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}"
source "$script_directory/site.sh" && source "$script_directory/launch.sh" || exit 1

# A requeued job keeps its id, and so its run directory. An explicit --name or --resume takes precedence.
name=(--name "job-$SLURM_JOB_ID")
for argument in "$@"; do
    case $argument in -r | --resume | --resume=*) name=() ;; esac
done
cpn_run train "${name[@]}" "$@"
