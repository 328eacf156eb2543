#!/bin/bash
# Tests the nodes, the network and the output directory in about a minute. Request the resources of the real job.
# It takes the arguments of `cpn doctor`, and the report is in slurm-JOB.out:
#   sbatch --nodes=4 slurm/doctor.sbatch -o /scratch/outputs
#SBATCH --job-name=cpn-doctor
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=00:10:00

script_directory="${CPN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}"
source "$script_directory/site.sh" && source "$script_directory/launch.sh" || exit 1

cpn_run doctor "$@"
