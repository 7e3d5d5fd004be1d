# shellcheck shell=bash
# Sourced by the tests in this folder, and by scripts/elastic-soak, with $bin set to the folder of
# the built programs. It starts a job in the background, and waits for lines of its output.
: "${bin:?}"
# shellcheck source=tests/programs/checks.sh
source "$(dirname "${BASH_SOURCE[0]}")/../checks.sh"

log_line='^rankwise [0-9]'

# starts COMMAND...: starts the job. $job is its process, and $output grows as its lines are read.
starts() {
  rm -f lines stop
  mkfifo lines
  "$@" >lines 2>&1 &
  job=$! output=
  exec 3<lines
}

# reads_line: adds the job's next line to $output, and keeps it in $line. It returns 1 at the end.
# The lines of RANKWISE_LOG are left out of $output.
reads_line() {
  local status=0
  IFS= read -r -t 100 -u 3 line || status=$?
  ((status <= 128)) || fail "the job hangs"
  ((status == 0)) || return 1
  [[ $line =~ $log_line ]] || output+=$line$'\n'
}

# awaits PATTERN: reads on until $output matches that regular expression, and sets BASH_REMATCH.
awaits() {
  until [[ $output =~ $1 ]]; do reads_line || fail "the job ended without: $1"; done
}

# ends STATUS: reads the rest, and checks the job's status.
ends() {
  local status=0
  while reads_line; do :; done
  wait "$job" || status=$?
  job=
  ((status == $1)) || fail "exit status $status, not $1"
}

# side_by_side CASE...: runs each case, which is a function and its arguments, in its own folder.
side_by_side() {
  local case failed=0
  local -A cases
  for case in "$@"; do
    (
      trap '[[ -z ${job:-} ]] || kill -KILL "$job"' EXIT
      mkdir "$case" && cd "$case"
      $case
    ) &
    cases[$case]=$!
  done
  for case in "$@"; do
    wait "${cases[$case]}" || { echo "failed: $case" >&2 && failed=1; }
  done
  ((failed == 0)) || exit 1
}

# The rest is for jobs of elastic_program.

# works PROCESS...: waits until a world of those processes, in that order, has committed a step.
works() { awaits "processes $* have committed"; }

# signals SIGNAL PROCESS
signals() {
  awaits "process $2 has the id ([0-9]+)"
  kill "-$1" "${BASH_REMATCH[1]}"
}

# all_have VERB COUNT: that many processes have "finished" or "saved", with the weights that one
# rank alone has after as many steps.
all_have() {
  [[ $output =~ $1\ (steps=[0-9]+) ]] || fail "no process has $1"
  local alone
  alone=$(env -u RANKWISE_CONFIG "$bin/elastic_program" plain=1 "${BASH_REMATCH[1]}" | grep -o 'steps=.*')
  says " $1 steps=" "$2"
  says " $1 $alone" "$2"
}

# finishes COUNT: tells the job to stop, and checks that it ends well with that many processes.
finishes() {
  touch stop
  ends 0
  all_have finished "$1"
}
