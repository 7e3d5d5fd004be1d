#!/usr/bin/env bash
# Ranks that are processes, and that call exit() or fork().
rankwise=$1 program=$2
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

echo '{"backend": "tcp", "timeout": 30}' >job.json
job() { "$rankwise" run -n 4 --config job.json -- "$program" "$@"; }

# An exit with status 0 finishes the rank, as a return does.
for _ in {1..10}; do
  exits 0 job exit-all
  [[ -z $output ]] || fail "a clean exit printed something"
done
echo '{"backend": "tcp", "trace": "trace.json"}' >traced.json
exits 0 "$rankwise" run -n 4 --config traced.json -- "$program" exit-all
output=$(cat trace.json)
says '"cat":"call","name":"barrier"' 4

# Ranks can still connect while their processes exit.
exits 0 job sum-at-exit
says ' of 4: 10' 4

# A call that nobody waits for fails the job, whether or not it has ended by then.
exits 1 job exit-all-unwaited
[[ $output == *"called exit() before the wait for"*"allreduce #1"* ]] || fail "no call is named"

# A save for which nobody waits is finished, and its failure fails the process.
small_files() (trap '' XFSZ && ulimit -f 2048 && "$@")
echo '{"backend": "tcp", "timeout": 30, "tcp": {"shared_memory": false}}' >sockets.json
sockets() { "$rankwise" run -n 2 --config sockets.json -- "$program" "$@"; }
for start in "$program" sockets; do
  for end in save-exit save-return; do
    rm -rf run
    exits 1 small_files "$start" $end run
    [[ $output == *"cannot write it: File too large"* ]] || fail "the failure is not named"
    exits 0 "$start" $end run
    [[ -f run/000001-step-1/manifest.json ]] || fail "the save was not finished"
  done
done
rm -rf run
exits 0 sockets save-mismatch run
[[ -f run/000001-step-1/manifest.json ]] || fail "the save of a failed world was not finished"

for rank in 0 2; do
  exits 0 job exit-late "$rank"
  [[ -z $output ]] || fail "a clean exit printed something"

  # A rank that exits while it is needed, or with another status, is lost.
  exits 1 job exit-early "$rank"
  says "PeerError: rank $rank was lost: its process exited while it was still needed" 3
  says "rankwise: rank $rank was lost"
  exits 1 job exit-unwaited "$rank"
  says "PeerError: rank $rank was lost" 3
  says "rankwise: rank $rank called exit() before the wait for"
  exits 4 job exit-failing "$rank"
  says "PeerError: rank $rank was lost" 3

  # A child neither keeps a dead rank's connections open, nor ends those of a living one.
  exits 137 job fork-kill "$rank"
  says "PeerError: rank $rank was lost" 3
  ASAN_OPTIONS=detect_leaks=0 exits 0 job fork-exit "$rank"  # A child cannot free its backend.
  says ' of 4: 10' 8
done
echo "all passed"
