#!/usr/bin/env bash
# A frozen process ends in a timeout that names it, on all others. Processes that are suspended while
# they wait do not count that time. The jobs run side by side, as each takes some seconds.
rankwise=$1 program=$2 program_on_double=$3
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/../checks.sh"

echo '{"timeout": 4}' >impatient.json
echo '{"timeout": 4, "backend": "nccl"}' >nccl.json
declare -A jobs suspended
"$rankwise" run -n 4 --config impatient.json -- "$program" suspend 6 >tcp.log 2>&1 &
suspended[tcp]=$!
mkdir post
DOUBLE_FOLDER=$PWD/post "$rankwise" run -n 4 --config nccl.json -- "$program_on_double" suspend 6 >nccl.log 2>&1 &
suspended[nccl]=$!
for case in 'freeze 0' 'freeze 2' 'freeze-late 0' 'freeze-late 2'; do
  # shellcheck disable=SC2086  # A case is two arguments.
  "$rankwise" run -n 3 --config impatient.json -- "$program" $case >"$case.log" 2>&1 &
  jobs[$case]=$!
done
for case in "${!jobs[@]}"; do
  status=0
  wait "${jobs[$case]}" || status=$?
  output=$(cat "$case.log")
  ((status == 1)) || fail "exit status $status, not 1: $case"
  says 'error: timeout: ' 2
  says "blames: ${case#* }." 2
done
for backend in "${!suspended[@]}"; do
  status=0
  wait "${suspended[$backend]}" || status=$?
  output=$(cat "$backend.log")
  ((status == 0)) || fail "exit status $status after a suspension on $backend"
  says ' of 4: 10' 4
done
echo "all passed"
