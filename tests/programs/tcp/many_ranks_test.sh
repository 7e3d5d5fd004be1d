#!/usr/bin/env bash
# A job of 128 processes starts, gives every rank the right sum, and ends well. Only rank 0 may have
# enough descriptors for a connection to every other rank.
rankwise=$1 program=$2
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/../checks.sh"

# shellcheck disable=SC2016  # Each rank expands these.
exits 0 "$rankwise" run -n 128 -- sh -c 'ulimit -n $((RANK == 0 ? 192 : 64)); exec "$0" sum' "$program"
says ' of 128: 8256' 128
says 'rank 127 of 128'
echo "all passed"
