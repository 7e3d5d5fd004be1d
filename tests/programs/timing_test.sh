#!/usr/bin/env bash
# calibrate, traces of real processes, the log, and report.
source_tree=$1 bin=$2
rankwise=$bin/rankwise
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

# bench's tables lead back to the cluster that made them.
world() { echo "{\"world_size\": $1, \"sim\": {\"cluster\": $2}}" >world.json; }
for ranks in 2 4; do
  world $ranks '{"like": "ethernet", "nic": {"bandwidth": "2Gb/s", "latency": "80us"}}'
  "$rankwise" bench --config world.json --sizes 8,1MiB,16MiB --csv
done >runs.csv
exits 0 "$rankwise" calibrate runs.csv -o fitted.json --svg fit.svg --leave-out
says 'Started from ethernet'
says 'all across nodes'
grep -q '<polyline' fit.svg || fail "no plot"
world 8 '"fitted.json"'
exits 0 "$rankwise" bench --config world.json --sizes 1GB --csv
awk -F, 'NR == 2 { exit !($6 > 0.23 && $6 < 0.24) }' <<<"$output" || fail "not 94% of 2 Gb/s"
exits 1 "$rankwise" calibrate absent.log -o fitted.json
says 'absent.log: cannot read it'
for options in '-o ./runs.csv' '--svg runs.csv' '-o new --svg new'; do
  # shellcheck disable=SC2086
  exits 1 "$rankwise" calibrate runs.csv $options
  says 'it would be overwritten'
done
exits 1 "$rankwise" calibrate runs.csv --like v100
says 'one of h100'
exits 0 "$rankwise" check world.json

# Processes share one file, whatever becomes of them.
echo '{"trace": "run.json"}' >traced.json
ranks=("$rankwise" run -n 3 --config traced.json -- "$bin/rank_program")
RANKWISE_LOG=debug exits 0 "${ranks[@]}" sum
says 'allreduce #1 (sum) at rank_program.cpp' 6
exits 0 "$rankwise" report run.json
says '3 ranks on tcp'
says 'The trace of' 0
exits 1 "$rankwise" report run.json --svg ./run.json
says 'run.json: it would be overwritten'
exits 3 "${ranks[@]}" throw 1
exits 0 "$rankwise" report run.json
says 'The run failed: rank 1 failed: out of ideas'
exits 137 "${ranks[@]}" kill 0
exits 0 "$rankwise" report run.json --svg run.svg
says 'The run failed: rank 0 was lost'
says 'The trace of rank 0 '
RANKWISE_LOG=verbose exits 1 "$bin/rank_program"
says '"RANKWISE_LOG" is "verbose"'

head -c 500 run.json >cut.json
for file in cut.json traced.json; do
  exits 1 "$rankwise" report $file
  says "$file: this is no whole trace"
done

# The manual shows what the example gives.
if [[ -x $bin/overlap ]]; then
  mkdir configs && cp "$source_tree/configs/overlap.json" configs
  exits 0 "$bin/overlap" configs/overlap.json
  exits 0 "$rankwise" report configs/overlap.trace.json --svg overlap.svg
  [[ $(<"$source_tree/docs/tracing.md") == *"$output"* ]] || fail "docs/tracing.md shows another report"
  cmp overlap.svg "$source_tree/docs/images/overlap.svg"
fi
echo "all passed"
