# Your site's settings. Jobs read it when they start, and `cpn submit` before it calls sbatch.
# When you call sbatch yourself, run `source slurm/site.sh` first.

# export SBATCH_ACCOUNT=my-project
# export SBATCH_PARTITION=gpu

# module load Python OpenMPI
# source "$HOME/cpn/.venv/bin/activate"

# How srun starts MPI: pmi2 for MPICH and its derivatives, and for an Open MPI 4 built with it; else pmix for Open MPI.
export CPN_MPI="${CPN_MPI:-pmi2}"
export CPN_PYTHON="${CPN_PYTHON:-python}"
