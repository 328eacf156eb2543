# cpn_run ARGUMENTS runs cpn on every task of the job. When Slurm warns of the time limit (SIGUSR1), cpn saves and
# exits with 75. The job is then requeued, and its next start continues where this one stopped.
cpn_run() {
    local step status warned= cancelled=
    # srun does not inherit --cpus-per-task in some versions. --wait ends the other tasks soon after one has died.
    srun --mpi="$CPN_MPI" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --wait=30 "$CPN_PYTHON" -m cpn "$@" &
    step=$!
    trap 'warned=1; kill -USR1 "$step" 2>/dev/null' USR1
    trap 'cancelled=1' TERM  # after scancel there is no requeue; after preemption, Slurm itself requeues
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a trap interrupts `wait`
    wait "$step"
    status=$?
    # If SIGUSR1 arrives before cpn has installed its handler, the exit status is above 128.
    if [[ -z $cancelled && ($status == 75 || (-n $warned && $status -gt 128)) ]]; then
        cpn_requeue "${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}"
    fi
    return "$status"
}

# Containers often lack scontrol, and a site can forbid requeueing.
cpn_requeue() {
    if command -v scontrol >/dev/null; then
        echo "Requeueing job $1"  # first, since a requeue that succeeds ends this script
        scontrol requeue "$1" && return
        echo "cpn: job $1 was NOT requeued: scontrol failed, as shown above." >&2
    else
        echo "cpn: job $1 was NOT requeued: there is no scontrol on this node. Add it to the PATH in site.sh." >&2
    fi
    echo "cpn: its work is saved. To continue, submit it again; for training, with --resume and its run directory." >&2
}
