#!/usr/bin/env bash
# NCCL's backend with a process for each rank, against the double.
bin=$1
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

mkdir post
export DOUBLE_FOLDER=$PWD/post DOUBLE_ONE_QUEUE=1

echo '{"backend": "nccl", "timeout": 60}' >nccl.json
ranks=("$bin/rankwise" run -n 3 --config nccl.json --)
program=$bin/rank_program_on_double

exits 0 "${ranks[@]}" "$bin/conformance_tests" --backend=nccl \
  --source-file='*cuda_test.cpp,*graph_test.cpp,*order_test.cpp,*symmetric_test.cpp,*uneven_rooted_test.cpp'

# shellcheck disable=SC2016  # Each rank expands these.
{
  exits 0 "${ranks[@]}" sh -c 'LOCAL_RANK=$((2 - RANK)) exec "$0" device' "$program"
  says 'rank 0 is on cuda:2'
  exits 1 "${ranks[@]}" sh -c 'DOUBLE_NCCL_VERSION=2280$((9 - RANK / 2)) exec "$0"' "$program"
  says 'rank 0 has NCCL 2.28.9, but rank 2 has 2.28.8' 3
  echo '{"backend": "nccl", "nccl": {"exact": true}}' >1.json
  exits 1 "${ranks[@]}" sh -c '[ "$RANK" != 1 ] || RANKWISE_CONFIG=1.json; exec "$0"' "$program"
  says 'the configs of ranks 0 and 1 differ in "nccl.exact"' 3
}
DOUBLE_GPUS=2 exits 1 "${ranks[@]}" "$program"
says 'too few GPUs: ranks 0 and 2 are both on cuda:0' 3

for how in kill-early kill-late; do
  for victim in 0 2; do
    exits 137 "${ranks[@]}" "$program" $how $victim
    says "PeerError: rank $victim was lost" 2
  done
done
exits 0 "${ranks[@]}" "$program" exit-all
echo "all passed"
