#!/usr/bin/env bash
# The training example is killed at random, and resumed on other worlds, strategies and backends.
rankwise=$1
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
needs_data
train=("$2" --data "$data")
saving=("${train[@]}" --checkpoint run --checkpoint-every 1) # So most kills fall within a background save.

latest() { find run -maxdepth 1 -name '*-step-*' 2>/dev/null | sed 's/.*-step-//' | sort -n | tail -n 1; }

# kill_later PID: some saves from now.
kill_later() {
  local target=$(($(latest) + 2 + RANDOM % 20))
  while kill -0 "$1" && (($(latest) + 0 < target)); do sleep 0.01; done
  kill -KILL "$1"
}

# ends_unbroken STEPS: $output has the result of a run that was never killed.
ends_unbroken() {
  local result
  result=$(grep -o 'test_accuracy=.*' <<<"$output")
  exits 0 "${train[@]}" --steps "$1"
  says "$result"
}

for world in 'sim 4 sharded' 'tcp 2 replicated' 'sim 1 replicated' 'tcp 8 sharded'; do
  read -r backend size strategy <<<"$world"
  echo "{\"backend\": \"$backend\", \"world_size\": $size}" >world.json
  from=$(latest) || true
  "${saving[@]}" --config world.json --strategy "$strategy" >log &
  kill_later $!
  wait $! 2>/dev/null || true
  output=$(<log)
  says "resumed_step=$from" $((from > 0))
done
steps=$(($(latest) + 3))
exits 0 "$rankwise" run -n 4 -- "${saving[@]}" --steps $steps
ends_unbroken $steps
[[ $(find run -mindepth 1 -maxdepth 1 | wc -l) == 2 ]] || fail "it left $(ls run)"
exits 1 "${saving[@]}" --steps 1
says "the checkpoint is at step $steps, past the 1 steps"
exits 105 "$2" --checkpoint ''
says '--checkpoint: it is empty'

# A save that fails in the background ends the run, and leaves the last checkpoint.
before=$(ls -A run)
exits 1 bash -c 'trap "" XFSZ; ulimit -f 100; exec "$@"' limited "${saving[@]}" --steps $((steps + 1))
says 'cannot write it: File too large'
says "This was the save of step $((steps + 1))"
[[ $(ls -A run) == "$before" ]] || fail "the failed save left $(ls -A run)"

# Unattended: a rank is killed in each of the first two tries.
rank() {
  ((TORCHELASTIC_RESTART_COUNT < 2)) || exec "$@" --steps $(($(latest) + 3))
  ((RANK != TORCHELASTIC_RESTART_COUNT)) || kill_later $$ &
  exec "$@"
}
export -f latest kill_later rank
exits 0 "$rankwise" run -n 2 --max-restarts 2 -- bash -c 'rank "$@"' rank "${saving[@]}" --strategy sharded
says resumed_step= 3
ends_unbroken "$(latest)"

# A second run is refused while the first is alive, goes on while it is stopped, and the first is
# refused when it wakes.
steps=$(latest)
"${saving[@]}" --steps 1000000 >log 2>&1 &
first=$!
trap 'kill -KILL $first 2>/dev/null || true; rm -rf "$scratch"' EXIT
while kill -0 $first && (($(latest) + 0 <= steps)); do sleep 0.01; done
exits 1 "${saving[@]}" --steps 1000000
says 'Checkpoints::start_save at'
kill -STOP $first
steps=$(($(latest) + 4))
exits 0 "${saving[@]}" --steps $steps
before=$(ls -A run)
kill -CONT $first
status=0
wait $first || status=$?
trap 'rm -rf "$scratch"' EXIT
output=$(<log)
says ': another run has'
[[ $status == 1 && $(ls -A run) == "$before" ]] || fail "the stale run left $(ls -A run)"
echo "all passed"
