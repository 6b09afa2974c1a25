#!/bin/bash
# Trains on two to four hosts, and goes on after a lost rank or host, a preemption or the time limit:
#
#     sbatch examples/slurm.sbatch train.yaml [key=value ...]
#
# The layout must fit any number of hosts, as auto and ddp=auto,fsdp=8 do.
# This script has not run on a real Slurm cluster. Try it on a short job first.
#
# Only srun is told the tasks. Given here, their number would stay that of the first start, and so would the hosts'.
#SBATCH --nodes=2-4
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# When a host fails, Slurm starts the job again, on as many hosts as it then has. With --no-kill, a job that has lost
# this script's host would sit idle on the others.
#SBATCH --requeue
#SBATCH --open-mode=append
# 300 seconds before the limit. That must cover a step, an evaluation and a save.
#SBATCH --signal=B:USR1@300

# The ranks must notice a failed host, and save, before Slurm does and ends them. By default that takes it 5 minutes.
timeout="parallel.timeout=2 minutes"

# $! is the srun below. A copy in a variable would not be set yet if the signal came just as srun starts.
# Preempted or cancelled: save. Slurm requeues a preempted job by itself, and must not requeue a cancelled one.
trap 'is_stopped=1; kill -USR1 "$!"' TERM
# Out of time: save, and then ask for more.
trap 'is_stopped=1; is_out_of_time=1; kill -USR1 "$!"' USR1

for _launch in 1 2 3 4; do
    # When a rank is lost, the others need time to save, which --kill-on-bad-exit=1 would not leave them.
    # --wait ends those that are left 300 seconds after the first has exited, such as one that hangs.
    #
    # srun passes SIGUSR1 on to its tasks, whereas SIGTERM would make it kill them.
    # It runs in the background, as bash runs no trap while it waits for a command in the foreground.
    # To have srun start torchrun instead, one task a host, give torchrun
    #     --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1
    # or it dies of SIGUSR1 before its ranks have saved.
    srun --ntasks-per-node=8 --cpus-per-task=8 --kill-on-bad-exit=0 --wait=300 \
        samerun train "$1" "$timeout" "${@:2}" &

    # A trap ends `wait` early.
    while kill -0 "$!" 2>/dev/null; do wait "$!"; done
    wait "$!"
    status=$?

    # Finished, refused for bad input, or saved and stopped by a signal.
    case $status in 0 | 2 | 129 | 130 | 138 | 143) break ;; esac
    [[ -z $is_stopped ]] || break
done

if [[ -n $is_out_of_time && $status -ne 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
