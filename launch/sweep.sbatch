#!/usr/bin/env bash
# Runs a sweep on a Ray cluster that lasts as long as this Slurm job:
#
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 --time=4:00:00 launch/sweep.sbatch +sweep=full
#   sbatch --gpus=24 --cpus-per-gpu=8 --time=4:00:00 launch/sweep.sbatch +sweep=full
#
# With `doctor` before the sweep's words, it checks the job's nodes for that sweep instead.
# Activate the Python environment first, or name its interpreter in HELMEFF_PYTHON.
# HELMEFF_SRUN_OPTIONS holds options for every srun, such as a container's, with spaces between them.
# `helmeff submit` writes the same script with your site's settings filled in.
#SBATCH --job-name=helmeff
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

python=("${HELMEFF_PYTHON:-python}")
read -rd '' -a srun <<<"srun --export=ALL ${HELMEFF_SRUN_OPTIONS:-}"
# The folder is named after the job, so that a requeued job resumes it. A run_dir of your own wins.
sweep=("run_dir=results/slurm-$SLURM_JOB_ID" "$@")
check_driver=yes
if [[ ${1:-} == doctor ]]; then sweep=("$@") check_driver=no; fi
interface=${HELMEFF_INTERFACE:-}
max_requeues=3
startup_s=300

# ---- The job ----
set -uo pipefail
resumable=75
requeues=${SLURM_RESTART_COUNT:-0}
if ((requeues > max_requeues)); then
    echo "Requeued $requeues times, and the limit is $max_requeues. Submit the same run_dir again to resume." >&2
    exit $resumable
fi
echo "Job $SLURM_JOB_ID, start $((requeues + 1)), on $SLURM_JOB_NODELIST" >&2

# A job inherits the environment of the step that it was submitted from, and srun would take that step's CPU binding.
if [[ -n ${SLURM_STEP_ID:-} ]]; then unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_BIND@}" "${!SLURM_STEP@}"; fi
# SLURM_CLUSTERS may name several clusters, and the commands below must reach the one that runs this job.
unset SLURM_CLUSTERS
# vLLM builds some of its kernels with the environment's ninja, and goes without them if that is not on the PATH.
if [[ ${python[-1]} == */* ]]; then export PATH=${python[-1]%/*}:$PATH; fi

stopping="" cancelled=""
trap 'stopping=yes' USR1
trap 'cancelled=yes' TERM

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
node=("${python[@]}" -m helmeff_ray.cluster.slurm.node "--interface=$interface" "--startup-s=$startup_s")

# One task on each node takes the share of all the tasks that the job asked for there.
tasks=1
if [[ -n ${SLURM_NTASKS:-} && $SLURM_TASKS_PER_NODE =~ ^([0-9]+)(\(x[0-9]+\))?$ ]]; then tasks=${BASH_REMATCH[1]}; fi
step=("${srun[@]}" --ntasks-per-node=1 --kill-on-bad-exit=0)
# Since Slurm 22.05, srun does not inherit the job's --cpus-per-task.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then step+=("--cpus-per-task=$((SLURM_CPUS_PER_TASK * tasks))"); fi
# A step may not raise --gpus-per-task, so it asks for the same GPUs as a total.
if ((${SLURM_NTASKS:-0} > SLURM_JOB_NUM_NODES)) && [[ ${SLURM_GPUS_PER_TASK:-} =~ ^([^,]*:)?([0-9]+)$ ]]; then
    export SLURM_GPUS=${BASH_REMATCH[1]}$((BASH_REMATCH[2] * SLURM_NTASKS))
    unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK
fi

# Python runs only in steps, since it may exist only in their container.
survey=$("${step[@]}" "--nodes=$SLURM_JOB_NUM_NODES" "--ntasks=$SLURM_JOB_NUM_NODES" "${node[@]}" survey "$check_driver") || exit
declare -A gpus_on=()
address=""
# A container or a site's prolog may print lines of its own.
while read -r line; do
    if [[ $line =~ helmeff-node\ ([^ ]+)\ ([0-9]+)\ ([0-9.:]+) ]]; then
        gpus_on[${BASH_REMATCH[1]}]=${BASH_REMATCH[2]}
        if [[ ${BASH_REMATCH[1]} == "$SLURMD_NODENAME" ]]; then address=${BASH_REMATCH[3]}; fi
    elif [[ -n $line ]]; then
        printf '%s\n' "$line"
    fi
done <<<"$survey"
if ((${#gpus_on[@]} != SLURM_JOB_NUM_NODES)); then
    echo "error: ${#gpus_on[@]} of $SLURM_JOB_NUM_NODES nodes answered. Does an srun option redirect their output?" >&2
    exit 1
fi

start_on() {
    local place=(--nodes=1 --ntasks=1 "--nodelist=$1") type=""
    # Left alone, a step on one node would ask for the whole job's --gpus.
    if [[ -n ${SLURM_GPUS:-} ]]; then
        if [[ $SLURM_GPUS =~ ^([^,]*:)[0-9]+$ ]]; then type=${BASH_REMATCH[1]}; fi
        place+=("--gpus=$type${gpus_on[$1]}")
    fi
    "${step[@]}" "${place[@]}" "${node[@]}" "${@:2}" &
}
start_on "$SLURMD_NODENAME" head "$address" "${sweep[@]}"
head=$!
for name in "${!gpus_on[@]}"; do
    if [[ $name != "$SLURMD_NODENAME" ]]; then start_on "$name" join "$address"; fi
done

while kill -0 "$head" 2>/dev/null; do
    # srun passes the signal on, and the driver saves what it has.
    if [[ $stopping == yes ]]; then kill -USR1 "$head" && stopping=passed; fi
    sleep 1
done
wait "$head"
code=$?

# Asked this way, the other nodes clean up after themselves; killing their srun would not let them.
while [[ -n $(jobs -rp) ]]; do
    scancel --quiet --signal=TERM "$SLURM_JOB_ID" 2>/dev/null
    sleep 1
done

if ((code == resumable)) && [[ -z $cancelled && $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID") == RUNNING ]]; then
    if ((requeues < max_requeues)); then
        echo "Requeueing ($((requeues + 1)) of $max_requeues)." >&2
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Not requeued: the limit is $max_requeues. Submit the same run_dir again to resume." >&2
    fi
fi
exit "$code"
