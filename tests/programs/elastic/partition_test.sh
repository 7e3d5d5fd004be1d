#!/usr/bin/env bash
# The network of an elastic job on four hosts is cut in two, and exactly one side goes on. Each case
# has hosts of its own, which are network namespaces.
# shellcheck disable=SC2317  # side_by_side calls the cases.
# shellcheck source=tests/programs/hosts.sh
source "$(dirname "$0")/../hosts.sh"
bin=$1
# shellcheck source=tests/programs/elastic/jobs.sh
source "$(dirname "$0")/jobs.sh"

make_hosts 12
echo '{"timeout": 3, "elastic": {}}' >world.json
export RANKWISE_CONFIG=$PWD/world.json RANKWISE_SECRET=ours

# four_ranks FIRST_HOST: the ranks die with this shell.
four_ranks() {
  local rank
  local -a ranks
  for rank in 0 1 2 3; do
    RANK=$rank WORLD_SIZE=4 MASTER_ADDR=10.0.0.$(($1 + 1)) MASTER_PORT=29500 \
      setpriv --pdeathsig KILL ip netns exec "host$(($1 + rank))" "$bin/elastic_program" &
    ranks[rank]=$!
  done
  for rank in 0 1 2 3; do wait "${ranks[rank]}" || echo "rank $rank has the status $?"; done
}

# splits FIRST_HOST LOSERS WINNERS: both are ranks, with commas between them.
splits() {
  local rank losers winners
  IFS=, read -ra losers <<<"$2"
  IFS=, read -ra winners <<<"$3"
  ip link add "other$1" up type bridge
  starts four_ranks "$1"
  works 0 1 2 3
  for rank in "${losers[@]}"; do ip link set "port$(($1 + rank))" master "other$1"; done
  works "${winners[@]}"
  awaits "(PeerError: .*){${#losers[@]}}"
  finishes "${#winners[@]}"
  says 'have committed' 2
  says 'has the status' "${#losers[@]}"
  for rank in "${losers[@]}"; do says "rank $rank has the status 1"; done
}

side_by_side 'splits 0 3 0,1,2' 'splits 4 0 1,2,3' 'splits 8 1,2 0,3'
echo "all passed"
