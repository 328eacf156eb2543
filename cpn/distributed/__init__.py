"""MPI, process groups, devices and Slurm."""
