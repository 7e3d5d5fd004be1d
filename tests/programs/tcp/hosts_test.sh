#!/usr/bin/env bash
# Ranks on several hosts, which are network namespaces.
# shellcheck source=tests/programs/hosts.sh
source "$(dirname "$0")/../hosts.sh"
program=$1
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/../checks.sh"

export HOME=$PWD  # The hosts share the secret in this folder.
make_hosts 4
exits 0 on_hosts 4 "$program" sum
says ' of 4: 10' 4
export RANKWISE_SECRET=ours
exits 0 on_hosts 4 "$program" sum
says 'RANKWISE_SECRET' 0
if ip -n host0 address | grep -q fd00; then
  MASTER_ADDR=fd00::1 exits 0 on_hosts 3 "$program" sum
  says ' of 3: 6' 3
fi

# Rank 0's host knows its own name as loopback, and has a second rank.
for host in 0 1; do
  address=$([[ $host == 0 ]] && echo 127.0.1.1 || echo 10.0.0.1)
  echo "$address node0" >"hosts$host"
done
by_name() {
  # shellcheck disable=SC2016  # The inner shell expands these.
  RANK=$1 WORLD_SIZE=3 MASTER_ADDR=node0 MASTER_PORT=29500 ip netns exec "host$2" \
    sh -c 'mount --bind "$0" /etc/hosts && exec "$1" sum' "$PWD/hosts$2" "$program"
}
all_by_name() {
  by_name 0 0 &
  local first=$!
  by_name 1 0 &
  by_name 2 1 && wait "$first" && wait $!
}
exits 0 all_by_name
says ' of 3: 6' 3

echo '{"timeout": 4, "tcp": {"interface": "eth0"}}' >impatient.json
export RANKWISE_CONFIG=$PWD/impatient.json
exits 0 on_hosts 2 "$program" sum

if ! nft add table inet probe; then
  echo "this kernel has no nftables, so no link was cut" >&2
  exit 77
fi
cut_from() {
  echo "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }; add rule ip cut in ip saddr $1 drop'"
}
exits 1 on_hosts 4 "$program" cut 2 "$(cut_from 10.0.0.4)"
says 'blames: 2 3.' 4
says 'the link may be cut' 4
ip netns exec host2 nft flush ruleset

# A host that is cut off is blamed by all others, and itself blames rank 0.
exits 1 on_hosts 4 "$program" cut 1 "$(cut_from 10.0.0.0/24)"
says 'blames: 1.' 3
says 'blames: 0.'
ip netns exec host1 nft flush ruleset

# Rank 0 hears from none of the other hosts, so it blames its own, as they do.
exits 1 on_hosts 4 "$program" cut 0 "$(cut_from 10.0.0.0/24)"
says 'blames: 0.' 4
says 'the host of rank 0 is cut off'
ip netns exec host0 nft flush ruleset

# If only a host's data is stuck, it still answers rank 0, and all ranks blame it alone.
exits 1 on_hosts 4 "$program" cut 1 "$(cut_from '10.0.0.0/24 tcp sport != 29500')"
says 'blames: 1.' 4
says 'between the host 10.0.0.2 and' 4
ip netns exec host1 nft flush ruleset

# The same holds if the host's connections cannot even be made.
ip netns exec host1 sh -c "$(cut_from '10.0.0.0/24 tcp sport != 29500')"
exits 1 on_hosts 4 "$program" sum
says 'blames: 1.' 4
says 'between the host 10.0.0.2 and' 4
says 'cannot be reached from rank' 4
ip netns exec host1 nft flush ruleset

# The job ends during a short cut, so rank 0's last message must be sent again.
RANKWISE_CONFIG='' exits 0 on_hosts 4 "$program" cut 1 \
  "$(cut_from '10.0.0.0/24 tcp sport 29500') && { { sleep 3; nft flush ruleset; } & }"

# A cut that ends before the timeout does no harm. TCP by itself would retry after 6.6 and 13.2 s.
if [[ -e /proc/sys/net/ipv4/tcp_rto_max_ms ]]; then
  echo '{"timeout": 11}' >patient.json
  RANKWISE_CONFIG=$PWD/patient.json exits 0 on_hosts 4 "$program" cut 1 \
    "$(cut_from 10.0.0.0/24) && { { sleep 7; nft flush ruleset; } & }"
fi
echo "all passed"
