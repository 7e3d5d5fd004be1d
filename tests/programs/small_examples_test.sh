#!/usr/bin/env bash
# The examples that check their own results, on the simulator and as TCP processes.
bin=$1
source_tree=$(realpath "$(dirname "$0")/../..")
# shellcheck source=tests/programs/checks.sh
source "$source_tree/tests/programs/checks.sh"
# shellcheck source=tests/programs/pages.sh
source "$source_tree/tests/programs/pages.sh"

for backend in sim tcp; do
  echo "{\"backend\": \"$backend\"}" >world.json
  for size in 1 4; do
    exits 0 "$bin/rankwise" run -n $size --config world.json -- "$bin/state_vector"
    says "[0] 96 gates on $size ranks gave one rank's bits; norm 1"
    exits 0 "$bin/rankwise" run -n $((size + 1)) --config world.json -- "$bin/one_shot_allreduce"
    says "[0] 20 calls on $((size + 1)) ranks gave allreduce's bits"
    exits 0 "$bin/rankwise" run -n $size --config world.json -- "$bin/context_parallel"
    says "11 tokens on $size ranks: the convolution and attention match"
  done
  for size in 3 8; do
    exits 0 "$bin/rankwise" run -n $size --config world.json -- "$bin/experts"
    says "6 experts on $size ranks: the loss fell"
  done
done
output=$(cat "$source_tree/examples/experts.cpp")
shows "$source_tree/docs/experts.md" 'train_experts('
echo '{"device": "virtual", "world_size": 3}' >virtual.json
RANKWISE_CONFIG=virtual.json exits 0 "$bin/one_shot_allreduce"
says "[0] 20 calls on 3 ranks gave allreduce's bits"
echo '{"device": "meta", "world_size": 3}' >meta.json
RANKWISE_CONFIG=meta.json exits 0 "$bin/one_shot_allreduce"
says "[0] 20 calls on 3 ranks had no race"
RANKWISE_WORLD_SIZE=3 exits 1 "$bin/state_vector"
says 'a power of two'
echo "all passed"
