#!/usr/bin/env bash
# Runs `rankwise bench` on 4 network namespaces whose links are shaped to 1 Gbit/s each way, and gives
# the bus bandwidth as a share of that wire. Needs root.
#
#   bench/shaped.sh RANKWISE
set -euo pipefail
# shellcheck source=tests/programs/hosts.sh
source "$(dirname "$0")/../tests/programs/hosts.sh"

make_hosts 4
shape_links 4 1gbit 256kb 50ms

export RANKWISE_SECRET=bench
for op in allreduce allgather reduce_scatter alltoall broadcast reduce sendrecv; do
  on_hosts 4 "$1" bench --op "$op" --sizes 1MiB,16MiB,64MiB --csv |
    awk -F, 'NR > 1 { printf "%-14s %3d MiB  %5.1f%% of the wire\n", $1, $3 / 2^20, $6 / 0.125 * 100 }'
done
