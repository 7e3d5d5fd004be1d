#!/usr/bin/env bash
# calibrate, traces of real processes, the log, and report.
source_tree=$1 bin=$2 faults=$3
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
# Of two presets with one network, the fit starts from the fitted one. It keeps the GPU.
world 8 '"a100-40"'
"$rankwise" bench --config world.json --sizes 8,1GiB --csv >a100.csv
exits 0 "$rankwise" calibrate a100.csv
says 'Started from a100,'
exits 0 "$rankwise" calibrate a100.csv --like a100-40
says '"memory": "40GiB"'
cat >slow.log <<'END'
#  Rank  0 Group  0 Pid 1 on alpha device  0 [0x07] NVIDIA H100
#  Rank  1 Group  0 Pid 2 on alpha device  1 [0x08] NVIDIA H100
#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong
4000000 1000000 float sum -1 40 100 100 0 40 100 100 0
# Avg bus bandwidth : 100 FAILED
END
exits 0 "$rankwise" calibrate slow.log --op allreduce -o fitted.json
says 'warning: slow.log: it says "# Avg bus bandwidth : 100 FAILED"'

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

# Each failed attempt's trace is kept, whoever restarts the job.
rm run.*json
exits 3 "$rankwise" run -n 3 --config traced.json --max-restarts 2 "$bin/rank_program" throw 1
says 'the trace of the failed attempt is kept as' 2
exits 0 "${ranks[@]}" sum
exits 0 "${ranks[@]}" sum
says 'is kept' 0
[[ $(echo run.*json*) == 'run.attempt-1.json run.attempt-2.json run.attempt-3.json run.json' ]] || fail "$(ls)"
for file in run.attempt-*; do
  exits 0 "$rankwise" report "$file"
  says 'The run failed: rank 1 failed: out of ideas'
  says 'The trace of' 0
done
# Only the launcher knows that a job failed after its world had ended.
for count in TORCHELASTIC_RESTART_COUNT SLURM_RESTART_COUNT; do
  for kept in 1 0; do
    exits 0 env $count=1 RANKWISE_CONFIG=traced.json "$bin/rank_program" sum
    says 'is kept' $kept
  done
done

# The trace is whole on a file system without locks, though each write is slow.
LD_PRELOAD=$faults ASAN_OPTIONS=verify_asan_link_order=0 \
  exits 0 "$rankwise" run -n 8 --config traced.json "$bin/rank_program" sum
exits 0 "$rankwise" report run.json
says 'The trace of' 0

# A simulation that is killed keeps what it had. It cannot end, since nobody reads its output.
echo '{"backend": "sim", "world_size": 4, "trace": "sim.json"}' >simulated.json
long_run=("$rankwise" bench --config simulated.json --sizes "$(printf '8,%.0s' {1..2000})8")
mkfifo unread
"${long_run[@]}" >unread &
{
  until grep -qs '"cat":"call"' sim.json; do sleep 0.05; done
  kill -KILL $!
  wait $! 2>/dev/null || true
} <unread
exits 0 "$rankwise" report sim.json
says 'breaks off'
# So does one whose disk fills.
exits 0 bash -c 'trap "" XFSZ; ulimit -f 32; exec "$@"' - \
  "$rankwise" bench --config simulated.json --sizes "$(printf '8,%.0s' {1..20})8"
says 'ends early: File too large'
exits 0 "$rankwise" report sim.json
says 'The trace of ranks 0-3 breaks off'

# Endless and oversized files are refused within 1 GB. A sanitizer cannot start under that cap.
cap='ulimit -v 1000000;'
{ bash -c "$cap"' "$0" --version' "$rankwise"; } &>/dev/null || cap=
refuses() {
  exits 1 bash -c "$cap $1"' 2>/dev/null | "$@" /dev/stdin' - "$rankwise" "$2"
  says "over the limit of $3"
}
refuses 'cat /dev/zero' check '1 MiB'
[[ -z $cap ]] || refuses 'cat /dev/zero' calibrate '256 MiB' # A sanitizer would need gigabytes.
refuses 'cat /dev/zero' report '4 MiB'
refuses "head -c 100M /dev/zero | tr '\\0' ," calibrate '1 MiB'
refuses "yes '' | head -c 5M" calibrate '4000000 lines'
refuses "{ echo op,ranks,bytes,time_us; yes reduce,2,8,1 | head -n 20001; }" calibrate 20000
refuses "{ echo [; yes {},; }" report '10000 items'

RANKWISE_LOG=verbose exits 1 "$bin/rank_program"
says '"RANKWISE_LOG" is "verbose"'

head -c 500 run.json >cut.json
for file in cut.json traced.json; do
  exits 1 "$rankwise" report $file
  says "$file: this is no whole trace"
done

# The manual's picture is the one that the example gives.
if [[ -x $bin/overlap ]]; then
  mkdir configs && cp "$source_tree/configs/overlap.json" configs
  exits 0 "$bin/overlap" configs/overlap.json
  exits 0 "$rankwise" report configs/overlap.trace.json --svg overlap.svg
  cmp overlap.svg "$source_tree/docs/images/overlap.svg"
fi
echo "all passed"
