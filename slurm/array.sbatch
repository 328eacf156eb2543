#!/bin/bash
# One run for each config id of a schedule. It takes the arguments of `cpn train`, except -c and --name:
#   sbatch --array=0-3 slurm/array.sbatch -s my-grid.json -i /data/cells
#SBATCH --job-name=cpn-array
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

script_directory="${CPN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}"
source "$script_directory/site.sh" && source "$script_directory/launch.sh" || exit 1

id="${SLURM_ARRAY_TASK_ID:?submit this script with --array}"
cpn_run train "$@" -c "$id" --name "${CPN_SWEEP:-job-$SLURM_ARRAY_JOB_ID}-$id"
