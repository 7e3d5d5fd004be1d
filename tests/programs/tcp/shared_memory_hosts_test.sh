#!/usr/bin/env bash
# Shared memory in a world of several hosts, which are network namespaces with a small /dev/shm.
# shellcheck source=tests/programs/hosts.sh
source "$(dirname "$0")/../hosts.sh"
built=$1 conformance=$2
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/../checks.sh"

export RANKWISE_SECRET=ours
mount -t tmpfs -o size=64m none /dev/shm
make_hosts 2
program=$PWD/program # Another user must be able to run it.
cp "$built" "$program"
chmod a+rx . "$program"

for hosts in '0 0 1 1' '0 1 0 1'; do
  exits 0 placed "$hosts" "$program" bits
  says 'has the right bits, and 1 segments' 4
done
exits 0 placed '0 1 1 1' "$program" bits
says 'rank 0 has the right bits, and 0 segments'
says 'has the right bits, and 2 segments' 3

exits 0 placed '0 0 1 1' "$conformance" --backend=tcp --test-suite-exclude=large,kernels

# One pair of a host does without shared memory, and the other host keeps its own.
echo '{"tcp": {"shared_memory": false}}' >sockets.json
# shellcheck disable=SC2016  # Each rank expands these.
exits 0 placed '0 0 1 1' sh -c '[ "$RANK" != 3 ] || export RANKWISE_CONFIG=sockets.json; exec "$0" bits' "$program"
says 'has the right bits, and 1 segments' 2
says 'has the right bits, and 0 segments' 2

# A rank of another user gets no segment, even though it knows the secret.
# shellcheck disable=SC2016  # Each rank expands these.
exits 0 placed '0 0 0' sh -c 'exec setpriv --reuid $((RANK == 1 ? 65534 : 0)) "$0" bits' "$program"
says 'rank 1 has the right bits, and 0 segments'
says 'has the right bits, and 1 segments' 2

exits 137 placed '0 0 1 1' "$program" die-amid-sums 3
says 'PeerError: rank 3 was lost' 3
says 'wrong sum' 0
[[ -z $(ls -A /dev/shm) ]] || fail "something is left in /dev/shm"
echo "all passed"
