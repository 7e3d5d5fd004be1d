#!/usr/bin/env bash
# Real processes of an elastic job die, freeze and join under `rankwise run --elastic`. The part
# "quick" never waits for a timeout, and the part "timeouts" does.
# shellcheck disable=SC2317  # side_by_side calls the cases.
bin=$1 part=$2
# shellcheck source=tests/programs/elastic/jobs.sh
source "$(dirname "$0")/jobs.sh"

# trains RANKS REPLACEMENTS [ARGUMENTS...]: starts the job, on $backend and with the keys in $keys.
trains() {
  local program=$bin/elastic_program
  if [[ $backend == nccl ]]; then
    program+=_on_double
    mkdir post
    export DOUBLE_FOLDER=$PWD/post DOUBLE_ONE_QUEUE=1
  fi
  echo "{\"backend\": \"$backend\", $keys}" >world.json
  starts "$bin/rankwise" run -n "$1" --elastic --max-restarts "$2" --config world.json "$program" "${@:3}"
}
backend=tcp keys=
on_nccl() { backend=nccl "$@"; }

replaced() {
  trains 3 2
  works 0 1 2
  signals KILL 0
  works 1 2 3
  signals KILL 2
  works 1 3 4
  signals KILL 4
  awaits 'processes 1 3 4 have.*processes 1 3 have'
  finishes 2
  says 'replacement 1 of 2 starts for rank 0'
  says 'replacement 2 of 2 starts for rank 2'
  says 'replacement' 2
}

# dies_at_start PROCESS SURVIVORS...
dies_at_start() {
  trains 3 1 "die-at-start=$1"
  works "${@:2}" 3
  finishes 3
}

# dies_in_recovery WHEN FIRST SECOND SURVIVORS...
dies_in_recovery() {
  trains 5 0 "$1=$3"
  works 0 1 2 3 4
  signals KILL "$2"
  works "${@:4}"
  finishes 3
}

below_min_size() {
  keys='"elastic": {"min_size": 3}' trains 3 1
  works 0 1 2
  signals KILL 1
  ends 137
  says 'PeerError: rank 1 was lost' 2
  says '"elastic.min_size" is 3' 2
  says replacement 0
}

# The status is that of process 2, which is rank 1 by then.
exception() {
  trains 4 0 die-at-start=0 throw=2
  ends 3
  says 'error: out of ideas'
  says 'PeerError: rank 1 failed: out of ideas' 2
}

mismatch() {
  trains 3 1 mismatch=1
  ends 1
  says 'error: mismatch' 3
  for text in replacement generation; do says "$text" 0; done
}

# Rank 0's shell starts a newcomer by hand, which waits until a loss has made room for it.
waiting_newcomer() {
  echo '{"backend": "tcp", "elastic": {"max_size": 2}}' >world.json
  # shellcheck disable=SC2016  # The ranks' shells expand these.
  starts "$bin/rankwise" run -n 2 --elastic --config world.json sh -c \
    '[ "$RANK" = 0 ] || exec "$0"; RANKWISE_JOIN=1 RANKWISE_PROCESS=9 "$0" & "$0" && wait $!' "$bin/elastic_program"
  works 0 1
  signals KILL 1
  works 0 9
  finishes 2
  says 'processes 0 1 9' 0
}

# A newcomer that NCCL cannot use fails alone. Rank 0's shell starts it by hand, with rank 0's GPU.
unfit_newcomer() {
  mkdir post
  export DOUBLE_FOLDER=$PWD/post DOUBLE_ONE_QUEUE=1
  echo '{"backend": "nccl"}' >world.json
  # shellcheck disable=SC2016  # The ranks' shells expand these.
  starts "$bin/rankwise" run -n 2 --elastic --config world.json sh -c \
    '[ "$RANK" = 1 ] || RANKWISE_JOIN=1 RANKWISE_PROCESS=9 "$0" & exec "$0"' "$bin/elastic_program_on_double"
  awaits 'too few GPUs'
  awaits 'generation 2 has members 0-1, without member 2'
  finishes 2
}

# freezes PROCESS SURVIVORS...: it is dropped, and fails alone when it wakes.
freezes() {
  trains 3 0
  works 0 1 2
  signals STOP "$1"
  works "${@:2}"
  signals CONT "$1"
  awaits "rank $1 \(process [0-9]+\) exited with status 1"
  finishes 2
  says 'PeerError: '
  says 'have committed' 2
}

frozen_and_replaced() {
  trains 3 1
  works 0 1 2
  signals STOP 1
  works 0 2 3
  finishes 3
  says 'was dropped from the job, and is killed'
}

# The frozen process is ended after the job, and a survivor may take longer than that.
frozen_to_the_end() {
  trains 3 0 linger=0
  works 0 1 2
  signals STOP 2
  local frozen=${BASH_REMATCH[1]}
  works 0 1
  touch stop
  timeout 60 tail --pid="$frozen" -s 0.1 -f /dev/null
  touch leave
  finishes 2
  says 'rankwise: rank' 0
}

# A program that calls run() must not wait for a rank that has died before it connected.
not_elastic() {
  keys='' trains 3 1 plain=1 die-at-start=1
  ends 137
  says replacement 0
}

if [[ $part == quick ]]; then
  side_by_side replaced 'dies_at_start 0 1 2' 'dies_at_start 2 0 1' 'dies_in_recovery die-in-recovery 3 0 1 2 4' \
    'dies_in_recovery die-on-return 0 1 2 3 4' below_min_size exception mismatch 'on_nccl replaced' \
    'on_nccl dies_in_recovery die-in-recovery 0 1 2 3 4' waiting_newcomer unfit_newcomer not_elastic
else
  keys='"timeout": 4'
  side_by_side 'freezes 0 1 2' 'freezes 1 0 2' 'on_nccl freezes 1 0 2' frozen_and_replaced frozen_to_the_end
fi
echo "all passed"
