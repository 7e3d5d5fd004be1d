#!/usr/bin/env bash
# Builds and runs bench_simulator, with SimGrid's SMPI as one of its peers. Arguments go to smpirun.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install-deps build test smpi
cmake --preset release --log-level=WARNING >/dev/null
cmake --build --preset release --target bench_simulator >/dev/null
bench=$PWD/build/release/bin/bench_simulator

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
smpicc -O2 bench/smpi_allreduces.c -o "$scratch/allreduces"
cd "$scratch"
seq -f 'node%g' 0 1023 >hosts
# Any cluster will do, as only wall time is compared. SimGrid knows this document type, and fetches nothing.
cat >cluster.xml <<'END'
<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1">
  <cluster id="all" prefix="node" suffix="" radical="0-1023" speed="1Gf" bw="50GBps" lat="2.5us"/>
</platform>
END

# Like ours, it runs without private copies of globals, and does not time the ranks' compute.
"$bench" smpirun -np 1024 -platform cluster.xml -hostfile hosts -no-privatize \
  --cfg=smpi/simulate-computation:no --log=root.thres:critical "$@" ./allreduces
