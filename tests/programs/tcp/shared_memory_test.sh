#!/usr/bin/env bash
# Processes of one host share memory where they can, and get the same bits where they cannot.
rankwise=$1 program=$2 faults=$3
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/../checks.sh"

job() { "$rankwise" run -n 3 -- "$@"; }
exits 0 job "$program" bits
says 'has the right bits, and 2 segments' 3

# The ranks may differ in whether they allow it.
echo '{"tcp": {"shared_memory": false}}' >sockets.json
# shellcheck disable=SC2016  # Each rank expands these.
exits 0 job sh -c '[ "$RANK" != 1 ] || export RANKWISE_CONFIG=sockets.json; exec "$0" bits' "$program"
says 'has the right bits, and 1 segments' 2
says 'rank 1 has the right bits, and 0 segments'

# The rank that dials cannot make a segment, or the rank that accepts cannot get it.
for refused in memfd_create fallocate recvmsg; do
  exits 0 job env LD_PRELOAD="$faults" ASAN_OPTIONS=verify_asan_link_order=0 REFUSED_CALL=$refused \
    "$program" bits
  says 'has the right bits, and 0 segments' 3
done
# shellcheck disable=SC2016  # Each rank expands it.
exits 0 job sh -c 'ulimit -f 8; exec "$0" bits' "$program"
says 'has the right bits, and 0 segments' 3

for victim in 0 2; do
  exits 137 job "$program" die-amid-sums $victim
  says "PeerError: rank $victim was lost" 2
  says 'wrong sum' 0
done
echo "all passed"
