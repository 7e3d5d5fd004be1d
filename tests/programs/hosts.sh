# shellcheck shell=bash
# Sourced first by scripts that need several hosts. It runs the script again in namespaces of its own,
# so nothing reaches the machine's network and nothing is left behind. Without the right to make
# them, the script ends with status 77.
if [[ -z ${RANKWISE_OWN_NAMESPACES:-} ]]; then
  if ! unshare --net --mount sh -c 'ip link add probe type bridge && ip link add name one type veth peer name two' 2>/dev/null; then
    echo "this needs root, iproute2, and a kernel with network namespaces, bridges and veth" >&2
    exit 77
  fi
  RANKWISE_OWN_NAMESPACES=1 exec unshare --net --mount "$0" "$@"
fi

# make_hosts COUNT: host R is the namespace hostR, with 10.0.0.(R + 1) and fd00::(R + 1) on its eth0,
# which leads to portR of a switch.
make_hosts() {
  local rank
  mkdir -p /run/netns
  mount -t tmpfs none /run/netns
  ip link add switch up type bridge
  for ((rank = 0; rank < $1; ++rank)); do
    ip netns add "host$rank"
    ip link add "port$rank" up master switch type veth peer name eth0 netns "host$rank"
    ip -n "host$rank" address add "10.0.0.$((rank + 1))/24" dev eth0
    ip -n "host$rank" address add "fd00::$((rank + 1))/64" dev eth0 nodad 2>/dev/null || true
    ip -n "host$rank" link set eth0 up
    ip -n "host$rank" link set lo up
  done
}

# shape_links COUNT RATE BURST QUEUE: limits each host's link to that rate, both ways.
shape_links() {
  local rank shape=(root tbf rate "$2" burst "$3" latency "$4")
  for ((rank = 0; rank < $1; ++rank)); do
    tc -n "host$rank" qdisc add dev eth0 "${shape[@]}"
    tc qdisc add dev "port$rank" "${shape[@]}"
  done
}

# placed 'HOST...' COMMAND...: runs a rank on each of these hosts. Fails if any does.
placed() {
  local hosts rank process status=0 processes=()
  read -ra hosts <<<"$1"
  for rank in "${!hosts[@]}"; do
    RANK=$rank WORLD_SIZE=${#hosts[@]} MASTER_ADDR=${MASTER_ADDR:-10.0.0.1} MASTER_PORT=29500 \
      ip netns exec "host${hosts[rank]}" "${@:2}" &
    processes+=($!)
  done
  for process in "${processes[@]}"; do wait "$process" || status=$?; done
  return "$status"
}

# on_hosts COUNT COMMAND...: does the same with one rank on each host.
on_hosts() { placed "$(seq -s ' ' 0 $(($1 - 1)))" "${@:2}"; }
