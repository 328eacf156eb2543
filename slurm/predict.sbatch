#!/bin/bash
# Prediction, with the images and the tiles of large ones split among tasks. It takes the arguments of `cpn predict`:
#   sbatch slurm/predict.sbatch -m outputs/my-run -i /data/slides -o results
#SBATCH --job-name=cpn-predict
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

script_directory="${CPN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}"
source "$script_directory/site.sh" && source "$script_directory/launch.sh" || exit 1

cpn_run predict "$@"
