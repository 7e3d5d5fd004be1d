#!/usr/bin/env bash
# The training examples lose two of four processes, or are preempted and resumed. They must end with
# the weights of an undisturbed run.
#
# A job cannot finish before its signals arrive, because one survivor logs its calls into the pipe
# that the case reads. Once the pipe's 64 KiB are full, the job waits. That is at most 70 steps
# after the line that the case has read, and over 200 are left after the first line that it awaits.
# shellcheck disable=SC2317  # side_by_side calls the cases.
bin=$1
# shellcheck source=tests/programs/elastic/jobs.sh
source "$(dirname "$0")/jobs.sh"
needs_data

echo '{"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 6, "vocab_size": 131}' >model.json
seq 1000 1400 >text
echo '{"backend": "tcp", "elastic": {"min_size": 2}}' >elastic.json
# The first argument is the rank that logs.
# shellcheck disable=SC2016  # The ranks' shells expand these.
with_id=(sh -c 'echo "process $RANK has the id $$"; [ "$RANK" != "$0" ] || export RANKWISE_LOG=debug; exec "$@"')

# runs_to_the_end STATUS: works as `ends` does, but reads the log faster than the shell can.
runs_to_the_end() {
  output+=$(timeout 300 grep -v "$log_line" <&3)$'\n' || fail "the job hangs, or prints nothing more"
  ends "$1"
}

# choose EXAMPLE: sets $example to its command, and $under_way to a line that it prints in training.
choose() {
  if [[ $1 == fashion ]]; then
    example=("$bin/train_fashion" --data "$data" --steps 470) under_way='epoch=1 '
  else
    example=("$bin/train_gpt" --model ../model.json --data ../text --batch 8 --steps 400 --log-every 20)
    under_way='step=20/'
  fi
}

# Each case leaves its weights in a file, which are compared at the end.
keep_weights() {
  says weights=
  grep -oE 'weights=[0-9a-f]{64}' <<<"$output" >weights
}

undisturbed() {
  choose "$1"
  exits 0 "${example[@]}"
  keep_weights
}

# loses EXAMPLE FIRST SECOND SURVIVORS
loses() {
  choose "$1"
  starts "$bin/rankwise" run -n 4 --elastic --config ../elastic.json "${with_id[@]}" "${4%,*}" "${example[@]}"
  awaits "$under_way"
  signals KILL "$2"
  awaits 'generation=[0-9]+ members=.,.,. step=[1-9]'
  signals KILL "$3"
  awaits "members=$4 step=[1-9]"
  runs_to_the_end 0
  says 'so the run' 0 # It has not gone back.
  keep_weights
}

# preempted EXAMPLE OPTIONS...: the options are the launcher's.
preempted() {
  choose "$1"
  starts "$bin/rankwise" run -n 2 "${@:2}" "${with_id[@]}" 0 "${example[@]}" --checkpoint run
  awaits "$under_way"
  signals TERM 1
  runs_to_the_end 75
  says weights= 0
  awaits 'step ([0-9]+) is saved in run/'
  local step=${BASH_REMATCH[1]}
  exits 0 "${example[@]}" --checkpoint run
  says "resumed_step=$step"
  keep_weights
}
preempted_elastic() { preempted "$1" --elastic --config ../elastic.json; }

side_by_side 'undisturbed fashion' 'loses fashion 0 2 1,3' 'loses fashion 3 1 0,2' 'preempted fashion' \
  'undisturbed gpt' 'loses gpt 1 0 2,3' 'preempted_elastic gpt'
for name in fashion gpt; do
  output=$(grep '' ./*"$name"*/weights)
  says "$(<"undisturbed $name/weights")" "$(wc -l <<<"$output")"
done
echo "all passed"
