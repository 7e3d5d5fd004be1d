#!/usr/bin/env bash
# Real signals preempt real processes, whose main() does not catch Preempted.
# shellcheck disable=SC2317  # side_by_side calls the cases.
bin=$1
# shellcheck source=tests/programs/elastic/jobs.sh
source "$(dirname "$0")/jobs.sh"
run=("$bin/rankwise" run -n 3 --max-restarts 1)
program=$bin/elastic_program

# saves COUNT: the job ends with that many processes saved at one step, and with no complaint.
saves() {
  ends 75
  all_have saved "$1"
  for text in finished rror terminate restart replacement; do says "$text" 0; done
}

# one_rank SIGNAL ARGUMENTS...
one_rank() {
  starts "${run[@]}" "$program" "${@:2}"
  works 0 1 2
  signals "$1" 1
  saves 3
  says "rank 1 was preempted by SIG$1"
}

# launcher SIGNAL
launcher() {
  starts "${run[@]}" "$program" plain=1 save=1
  works 0 1 2
  kill "-$1" "$job"
  saves 3
}

before_the_first_step() {
  starts "${run[@]}" "$program" plain=1 save=2
  saves 3
  says 'saved steps=1 ' 3
}

without_the_line() {
  starts "${run[@]}" "$program" plain=1
  works 0 1 2
  kill -TERM "$job"
  ends 143
  says saved 0
}

killed_while_saving() {
  starts "$bin/rankwise" run -n 3 "$program" plain=1 save=2 die-in-save=2
  ends 137
  says 'PeerError: rank 2 was lost' 2
}

two_worlds() {
  exits 75 "$program" two-worlds
  says 'the child was killed'
  says 'the second world has saved'
}

# A signal to a replacement ends the whole job.
elastic() {
  starts "${run[@]}" --elastic "$program" save=1
  works 0 1 2
  signals KILL 0
  works 1 2 3
  signals TERM 3
  ends 75
  all_have saved 3
  for text in finished rror 'replacement 2'; do says "$text" 0; done
}

elastic_with_a_loss_while_saving() {
  starts "${run[@]}" --elastic "$program" save=1 die-in-save=1
  works 0 1 2
  signals USR1 1
  ends 75
  [[ $output =~ process\ 0\ saved && $output =~ process\ 2\ saved ]] || fail "the survivors have not saved"
  says finished\ steps 0
}

# Rank 0 outlasts the time after which the launcher stops a job that has not saved.
slow_upload() {
  starts "${run[@]}" "$program" plain=1 save=2 upload=0
  awaits 'was preempted, and exited'
  (exits 75 "$bin/rankwise" run -n 2 sh -c "trap '' TERM; [ \$RANK = 0 ] || exit 75; exec sleep 1000")
  touch leave
  saves 3
  says 'process 0 leaves'
}

# The shell dies of the signal, which its program never gets.
script_without_exec() {
  # shellcheck disable=SC2016  # The ranks' shells expand it.
  starts "${run[@]}" sh -c '"$0" plain=1 save=1; true' "$program"
  works 0 1 2
  kill -TERM "$job"
  ends 143
  says 'only if it starts it with exec'
}

side_by_side 'one_rank TERM plain=1 save=3' 'one_rank USR2 plain=2 save=1' 'launcher TERM' 'launcher USR1' \
  before_the_first_step without_the_line killed_while_saving two_worlds elastic elastic_with_a_loss_while_saving \
  slow_upload script_without_exec
echo "all passed"
