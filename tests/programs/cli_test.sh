#!/usr/bin/env bash
# The rankwise command, with real processes.
# shellcheck disable=SC2016  # The ranks' shells expand what is in single quotes.
rankwise=$1 program=$2 configs=$3 faults=$4
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

# check prints a config that it accepts again, or the file and the fault.
for config in "$configs"/*.json; do
  [[ $config != */schema.json ]] || continue
  "$rankwise" check "$config" >resolved.json
  exits 0 "$rankwise" check resolved.json
  [[ $output == "$(cat resolved.json)" ]] || fail "$config changed when it was read again"
done
echo '{"world_size": "many"}' >bad.json
exits 1 "$rankwise" check bad.json
says 'bad.json: "world_size" is "many"'
echo '{"trace": "~/run.json", "sim": {"cluster": "~/clusters/a100.json"}}' >home.json
HOME=$configs exits 0 "$rankwise" check home.json
says "$configs/run.json"
exits 1 env -u HOME "$rankwise" check home.json
says 'HOME names no folder'
echo '{"rank": 1}' >lonely.json
exits 1 "$rankwise" check lonely.json
says 'lonely.json: "rank" is 1'
exits 1 "$rankwise" run --config bad.json -- true
says 'bad.json: "world_size"'

# One process for each rank on TCP, and one for all on the simulator.
exits 0 "$rankwise" run -n 3 -- "$program" sum
says ' of 3: 6' 3
exits 0 "$rankwise" run --config "$configs/tcp4.json" -- "$program" sum
says ' of 4: 10' 4
echo '{"backend": "sim"}' >sim.json
exits 0 env RANK=5 "$rankwise" run -n 5 --config sim.json -- "$program" sum
says ' of 5: 15' 5
says 'rankwise:' 0
echo '{"sim": {"cluster": "h100"}}' >silent.json
exits 0 "$rankwise" run --config silent.json -- true
says 'silent.json names no "backend", so the ranks run on tcp'
for device in virtual meta; do
  echo "{\"device\": \"$device\"}" >$device.json
  exits 0 "$rankwise" run -n 2 --config $device.json -- "$program" streams
  says 'rankwise:' 0
done
echo '{"backend": "tcp", "device": "meta"}' >wrong.json
exits 1 "$rankwise" run -n 2 --config wrong.json -- true
says 'the device "meta" needs the backend "sim", but the backend is "tcp"'
exits 0 "$rankwise" bench -n 2 --config meta.json --sizes 1024GiB
says 1099511627776
exits 0 "$rankwise" run -n 2 --config sim.json -- sh -c 'echo "${RANK-none} $RANKWISE_CONFIG"'
says "none $(pwd -P)/sim.json"
exits 0 "$rankwise" run -n 2 -- sh -c 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR"'
says '1 1 2 127.0.0.1'
exits 0 "$rankwise" run -n 010 --config sim.json -- "$program" sum
says ' of 10: 55' 10
exits 105 "$rankwise" run --config '' -- true
says '--config: it is empty'
exits 1 "$rankwise" run -n 2 --config "$configs/tcp4.json" -- true
says '-n is 2, but "world_size"'

# The program's arguments reach it as they were typed.
exits 0 "$rankwise" run -- printf '<%s>' -n '[a,b]' '' '$HOME; x' -- --help
says '<-n><[a,b]><><$HOME; x><--><--help>'
exits 0 "$rankwise" run printf '<%s>' -n '[a,b]' -np --config -- --help
says '<-n><[a,b]><-np><--config><--><--help>'
for ranks in '-n 2' -n2 '-np 2' '--np 2' --nproc-per-node=2 '--nproc_per_node 2 --max_restarts 1' '-n 2 --prefix-output' \
  '--standalone --nnodes 1 --nproc-per-node 2' '--nnodes=1:1 -n 2 --no-python'; do
  # shellcheck disable=SC2086
  exits 0 "$rankwise" run $ranks sh -c 'echo "$WORLD_SIZE $*"' sh --epochs 3 -n 5
  says '2 --epochs 3 -n 5' 2
done
exits 105 "$rankwise" run --nnodes 2 true
says 'starts ranks on this host only'
exits 109 "$rankwise" run --epochs 3 true
says 'not expected: --epochs'
exits 1 "$rankwise" run -n 2 -- ./absent
says 'cannot start ./absent: No such file'
exits 1 "$rankwise" run -n 2
says 'name the program'
exits 106 "$rankwise" rnu
says "Start a program's ranks"

# Jobs that start at once do not collide.
jobs=()
for _ in {1..16}; do
  "$rankwise" run -n 2 -- "$program" sum >>many.log &
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job"; done
output=$(cat many.log)
says ' of 2: 3' 32

# All survivors blame the rank that failed, and the job has that rank's status.
for culprit in 0 2; do
  exits 3 "$rankwise" run -n 4 -- "$program" throw "$culprit"
  says 'error: out of ideas'
  says "PeerError: rank $culprit failed: out of ideas" 3
  exits 137 "$rankwise" run -n 4 -- "$program" kill "$culprit"
  says "PeerError: rank $culprit was lost" 3
  exits 1 "$rankwise" run -n 4 -- "$program" exit "$culprit"
  says "PeerError: rank $culprit was lost" 3
done
exits 7 "$rankwise" run -n 3 -- sh -c '[ "$RANK" = 1 ] && exit 7; exec sleep 1000'
says 'rank 1 (process'
exits 137 "$rankwise" run -- sh -c 'kill -KILL $$'

# On the simulator, no rank is blamed for being the first in the process.
exits 3 "$rankwise" run -n 4 --config sim.json -- "$program" throw 2
says 'rank 2 threw the exception'
says 'the simulation (process'
says 'rank 0' 0
exits 1 "$rankwise" run -n 4 --config sim.json -- "$program" exit-late 2
says 'rank 2 called exit()'

exits 1 bash -c 'ulimit -n 16; exec "$@"' - "$rankwise" run -n 24 -- "$program" sum
says 'file descriptors in this process, whose limit is 16' 24

# The launcher raises its own soft limit of descriptors, and leaves the ranks' alone.
exits 0 bash -c 'ulimit -Sn 32; exec "$@"' - "$rankwise" run -n 24 --prefix-output sh -c 'ulimit -n'
says '] 32' 24

# The ranks of one attempt share an id, which no other attempt has.
RANKWISE_JOB_ID=outer exits 5 "$rankwise" run -n 2 --max-restarts 1 sh -c 'echo "id $RANKWISE_JOB_ID"; exit 5'
says outer 0
[[ $(grep -E '^id .' <<<"$output" | sort -u | wc -l) == 2 ]] || fail "not two ids"

# Restarts, each with a secret of its own unless the user has one.
attempt='echo "attempt $TORCHELASTIC_RESTART_COUNT $RANKWISE_SECRET"; [ "$TORCHELASTIC_RESTART_COUNT" = 2 ] || exit 5'
exits 0 env -u RANKWISE_SECRET "$rankwise" run --max-restarts 9 -- sh -c "$attempt"
says 'rankwise: restart' 2
[[ $(grep -oE ' [0-9a-f]{64}$' <<<"$output" | sort -u | wc -l) == 3 ]] || fail "not three secrets"
exits 5 env RANKWISE_SECRET=mine "$rankwise" run --max-restarts 1 -- sh -c "$attempt"
says ' mine' 2

# Under --elastic, a program whose world needs all ranks fails as it does without, and gets no
# replacement. The folder elastic/ has the programs that go on.
exits 3 "$rankwise" run -n 4 --elastic --max-restarts 2 -- "$program" throw 2
says 'PeerError: rank 2 failed: out of ideas' 3
says replacement 0
says restart 0
exits 0 "$rankwise" run -n 3 --elastic -- "$program" sum
says ' of 3: 6' 3
exits 5 "$rankwise" run --elastic --max-restarts 1 --config sim.json -- sh -c 'exit 5'
says 'restart 1 of 1'
echo '{"backend": "tcp", "elastic": {}}' >elastic.json
RANKWISE_JOIN=1 RANKWISE_PROCESS=7 RANKWISE_MEMBERSHIP_FILE=outer exits 0 "$rankwise" run --config elastic.json \
  sh -c 'echo "<$RANKWISE_JOIN$RANKWISE_PROCESS$RANKWISE_MEMBERSHIP_FILE>"'
says '<>'
says 'elastic.json has "elastic", but without --elastic'

# A preempted job is not restarted.
exits 75 "$rankwise" run -n 2 --max-restarts 1 -- sh -c 'exit 75'
says 'was preempted'
says restart 0
exits 138 "$rankwise" run --max-restarts 1 -- sh -c 'kill -USR1 $PPID; exec sleep 1000'
says restart 0

# A mesh is checked against the world's size only once that is known.
echo '{"mesh": {"dp": -1, "tp": 2}}' >mesh.json
exits 0 "$rankwise" check mesh.json
says '"dp": -1'
RANKWISE_WORLD_SIZE=3 exits 1 "$rankwise" check mesh.json
says 'a multiple of 2 ranks, and there are 3'

# Prefixed lines stay whole, and on their own stream.
exits 0 "$rankwise" run -n 3 --prefix-output -- sh -c 'seq -f "line %g of $RANK" 5000; printf end'
[[ $(grep -cE '^\[(.)\] line [0-9]+ of \1$' <<<"$output") == 15000 ]] || fail "torn lines"
says '] end' 3
exits 0 sh -c '"$0" run -n 2 --prefix-output -- sh -c "echo out; echo err >&2" >/dev/null' "$rankwise"
says '[1] err'
says out 0
exits 141 bash -o pipefail -c '"$0" run -n 2 --prefix-output -- yes 2>/dev/null | head -n 1' "$rankwise"

# So do this_rank's, from processes and from threads, though each is longer than a pipe holds.
echo '{"backend": "sim"}' >threads.json
whole_lines() { tr -s 0-2 <<<"$output" | grep -cE '^\[(.)\] \1$'; }
exits 0 "$rankwise" run -n 3 -- sh -c 'LOCAL_RANK=$((2 - RANK)) exec "$0" print' "$program"
[[ $(whole_lines) == 60 ]] || fail "torn lines"
says '[2] thread of 2/3, local 0'
says '[1] third line'
exits 0 "$rankwise" run -n 3 --config threads.json -- "$program" print
[[ $(whole_lines) == 60 ]] || fail "torn lines"
says '[2] thread of 2/3'

# What a rank leaves behind ends too, or this output would stay open.
exits 0 "$rankwise" run -n 2 -- sh -c '(sleep 1000; :) & setsid sleep 1000 &'

# bench predicts on the simulator, and measures as threads or processes.
echo '{"backend": "sim", "world_size": 4, "sim": {"cluster": {"algorithms": "ideal", "nic": {"bandwidth": "1GB/s"}}}}' >slow.json
exits 0 "$rankwise" bench --config slow.json --op allreduce --sizes 1MB,8GB --csv
says 'op,ranks,bytes,time_us,algbw_GBps,busbw_GBps'
says 'allreduce,4,1000000,1500.000,0.666667,1'
says 'allreduce,4,8000000000,12000000.000,'
for op in reduce broadcast allgather reduce_scatter gather scatter alltoall barrier split sendrecv; do
  exits 0 "$rankwise" bench --config slow.json --op "$op" --sizes 1KiB
  says "$op  "
done
exits 0 "$rankwise" run -n 3 -- "$rankwise" bench --op allgather --sizes 100 --csv
says 'allgather,3,96,'
for ranks in -n -np; do
  exits 0 "$rankwise" bench $ranks 8 --sizes 8 --csv
  says 'allreduce,8,8,'
  says "the simulator's predictions"
done
echo '{"backend": "sim", "world_size": 8, "device": "meta", "sim": {"play": [5, 3]}}' >played.json
exits 0 "$rankwise" bench --config played.json --sizes 8 --csv
says 'allreduce,8,8,'
exits 1 "$rankwise" bench -n 8 --config slow.json
says '-n is 8, but "world_size" in slow.json is 4'
exits 0 "$rankwise" bench --sizes 1mib
says 'one simulated rank has nobody to talk to'
says ' 1048576 '
exits 1 "$rankwise" bench --op allreduse
says 'must be one of allreduce, reduce'
exits 1 "$rankwise" bench --sizes 8,1XB
says '--sizes has "1XB"'

# A signal reaches the ranks, and none outlives the launcher: their pipe closes.
mkfifo started
for signal in TERM KILL; do
  "$rankwise" run -n 2 --max-restarts 1 -- sh -c 'echo up; exec sleep 1000' >started &
  launcher=$!
  {
    read -r _ && read -r _
    kill -"$signal" "$launcher"
    cat
  } <started
  status=0
  wait "$launcher" 2>/dev/null || status=$?
  ((status == 128 + $(kill -l "$signal"))) || fail "exit status $status after SIG$signal"
done

# ends_on_sigterm: the launcher in the background ends on that signal, with its status.
ends_on_sigterm() {
  local launcher=$! status=0
  kill -TERM "$launcher"
  wait "$launcher" || status=$?
  ((status == 143)) || fail "exit status $status after SIGTERM"
}
await_stop() { until [[ $(<"/proc/$1/status") == *'(stopped)'* ]]; do sleep 0.01; done; }

# So it does if a rank is stopped, before or after exec, or if nobody reads the job's output.
"$rankwise" run sh -c 'echo $$; kill -STOP $$' >started &
read -r rank <started
await_stop "$rank"
ends_on_sigterm
LD_PRELOAD=$faults ASAN_OPTIONS=verify_asan_link_order=0 "$rankwise" run -n 2 stop-before-exec >started &
{
  read -r rank && await_stop "$rank"
  ends_on_sigterm
} <started
"$rankwise" run --prefix-output yes >started &
{
  read -r _
  ends_on_sigterm
} <started
echo "all passed"
