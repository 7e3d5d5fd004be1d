#!/usr/bin/env bash
# How processes on one host start a job: its secret, its id, its configs and its descriptors.
program=$1
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/../checks.sh"
export HOME=$PWD/home
mkdir home elsewhere

# rank R [VARIABLE=VALUE...]: runs a rank of $size as srun would. The test's own process id is the
# job's, from which the ranks derive their ports.
size=2
rank() {
  env SLURM_PROCID="$1" SLURM_STEP_NUM_TASKS=$size SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=$$ \
    SLURM_STEP_ID=0 "${@:2}" "$program" sum
}

# job [VARIABLE=VALUE...]: runs all ranks, and sets the variables for the last one.
job() {
  local number process status=0 processes=()
  for ((number = 0; number < size - 1; ++number)); do
    rank "$number" &
    processes+=($!)
  done
  rank "$number" "$@" || status=$?
  for process in "${processes[@]}"; do wait "$process" || status=$?; done
  return "$status"
}

# Without the variable, the ranks make a secret together. Somebody with another home cannot join.
exits 0 job
says ' of 2: 3' 2
[[ $(stat -c %a home/.config/rankwise/secret) == 600 ]] || fail "others can read the secret"
rank 0 >first.log &
exits 1 rank 1 HOME="$PWD/elsewhere"
says 'do not share a home folder, set RANKWISE_SECRET'
exits 1 rank 1 HOME="$PWD/missing"
says 'the job has no secret'
exits 0 rank 1 HOME="$PWD/missing" RANKWISE_SECRET="$(cat home/.config/rankwise/secret)"
wait $! || fail "the refused ranks ended the job: $(cat first.log)"

echo '{"seed": 2}' >seed.json
exits 1 job RANKWISE_CONFIG=seed.json
says 'differ in "seed", which must be the same on all: it is 0 on rank 0, and 2 on rank 1' 2
echo '{"timeout": 99, "check_finite": true, "trace": "own.json"}' >own_keys.json
exits 0 job RANKWISE_CONFIG=own_keys.json

# One task is no world, so the program may simulate its own.
echo '{"world_size": 8}' >eight.json
size=1 exits 0 rank 0 RANKWISE_CONFIG=eight.json
says ' of 8: 36' 8

with_few_descriptors() { (ulimit -Sn 16 && job "$@"); }
size=16 exits 0 with_few_descriptors
says ' of 16: 136' 16
echo "all passed"
