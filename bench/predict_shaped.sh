#!/usr/bin/env bash
# Closes the loop on a real network: calibrates on TCP across 2 and 4 network namespaces with shaped
# links, and compares the simulator with runs on 3 and 8. Needs root.
#
#   bench/predict_shaped.sh RANKWISE [RATE] [CONGESTION CONTROL]
set -euo pipefail
# shellcheck source=tests/programs/hosts.sh
source "$(dirname "$0")/../tests/programs/hosts.sh"
rankwise=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

make_hosts 8
shape_links 8 "${2:-200mbit}" 96kb 2s # A queue that drops nothing.
for rank in {0..7}; do
  ip -n "host$rank" route replace 10.0.0.0/24 dev eth0 congctl "${3:-reno}"
done
export RANKWISE_SECRET=bench
ops=(allreduce allgather reduce_scatter alltoall broadcast reduce sendrecv)
large=1MiB,3MiB,6MiB

for ranks in 2 4; do
  for op in "${ops[@]}"; do
    on_hosts $ranks "$rankwise" bench --op "$op" --sizes 64,256KiB,$large --csv
  done
done >measured.csv
"$rankwise" calibrate measured.csv --output cluster.json

for ranks in 3 8; do
  echo "{\"world_size\": $ranks, \"sim\": {\"cluster\": \"cluster.json\"}}" >sim.json
  for op in "${ops[@]}"; do
    paste -d, <(on_hosts $ranks "$rankwise" bench --op "$op" --sizes $large --csv) \
      <("$rankwise" bench --config sim.json --op "$op" --sizes $large --csv) | tail -n +2
  done
done | awk -F, '
  { error = 100 * ($10 / $4 - 1); size = error < 0 ? -error : error; sum += size; if (size > worst) worst = size
    printf "%-14s %d ranks %3.0f MiB  measured %7.1f ms  predicted %+5.1f%%\n", $1, $2, $3 / 2^20, $4 / 1e3, error }
  END { printf "mean error %.1f%%, worst %.1f%%\n", sum / NR, worst }'
