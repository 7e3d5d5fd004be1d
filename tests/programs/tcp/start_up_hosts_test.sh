#!/usr/bin/env bash
# Jobs that start on a network that is not ready, or behind a service. Hosts are network namespaces.
# shellcheck source=tests/programs/hosts.sh
source "$(dirname "$0")/../hosts.sh"
program=$1
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/../checks.sh"
export HOME=$PWD RANKWISE_CONFIG=$PWD/world.json
echo '{"timeout": 60}' >world.json
make_hosts 3

# after CONDITION REPAIR COMMAND...: runs the command, and makes the repair once the condition holds.
after() {
  "${@:3}" &
  local job=$!
  while kill -0 "$job" 2>/dev/null && ! "$1"; do sleep 0.05; done
  "$2"
  wait "$job"
}

# The name of rank 0's host appears only when rank 0 listens.
echo 'hosts: files' >nsswitch.conf
touch hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
mount --bind hosts /etc/hosts
rank_zero_listens() { [[ -n $(ip netns exec host0 ss -Hltn 'sport = 29500') ]]; }
add_name() { echo '10.0.0.1 node0' >hosts; }
MASTER_ADDR=node0 exits 0 after rank_zero_listens add_name on_hosts 3 "$program" sum
says ' of 3: 6' 3

# Rank 2 has no route to rank 1 until it has tried five times.
ip -n host2 route add unreachable 10.0.0.2
echo '{"timeout": 3}' >impatient.json
RANKWISE_CONFIG=impatient.json exits 1 on_hosts 3 "$program" sum
says 'rank 2 cannot be reached from rank 1 (10.0.0.3:' 3
says 'if that is the wrong network, set "tcp.interface"' 3
says 'blames: 1 2.' 3
routes_missed() { ip netns exec host2 nstat -asz IpOutNoRoutes | awk '/^Ip/ { print $2 }'; }
ip -n host2 route del 10.0.0.2
ip -n host2 route del 10.0.0.0/24
ip -n host2 route add 10.0.0.1 dev eth0
before=$(routes_missed)
has_tried() { (($(routes_missed) >= before + 5)); }
add_route() { ip -n host2 route add 10.0.0.0/24 dev eth0; }
exits 0 after has_tried add_route on_hosts 3 "$program" sum
says ' of 3: 6' 3

# As a Kubernetes service does, 10.96.0.1 forwards one port to rank 0, and no host owns it.
if ! nft 'add table ip probe; add chain ip probe out { type nat hook output priority 0; }'; then
  echo "this kernel has no address translation, so no service was tried" >&2
  exit 77
fi
for host in host1 host2; do
  ip -n "$host" route add 10.96.0.1 dev eth0
  ip netns exec "$host" nft 'add table ip service
    add chain ip service out { type nat hook output priority 0; }
    add rule ip service out ip daddr 10.96.0.1 tcp dport 29500 dnat to 10.0.0.1'
done
echo '10.96.0.1 service' >hosts
for address in 10.96.0.1 service; do
  MASTER_ADDR=$address exits 0 on_hosts 3 "$program" sum
  says ' of 3: 6' 3
done
echo "all passed"
