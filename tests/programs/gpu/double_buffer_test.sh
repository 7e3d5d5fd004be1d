#!/usr/bin/env bash
# The example of the virtual GPU on each device without a GPU, and what the manual shows of it.
#
#   double_buffer_test.sh SOURCE_DIR BIN_DIR
source_tree=$1
export PATH=$2:$PATH
# shellcheck source=tests/programs/checks.sh
source "$source_tree/tests/programs/checks.sh"
# shellcheck source=tests/programs/pages.sh
source "$source_tree/tests/programs/pages.sh"

for world in '"sim"' '"tcp"' '"sim", "device": "virtual"'; do
  echo "{\"backend\": $world}" >world.json
  for size in 1 3; do # Three ranks need padding.
    exits 0 rankwise run -n $size --config world.json -- double_buffer 3 50
    says 'result right'
  done
done
exits 1 double_buffer 3 wide
says 'must be whole numbers'

page=$source_tree/docs/virtual-gpu.md
output=$(cat "$source_tree/examples/double_buffer/model.hpp")
shows "$page" 'void multiply('
shows "$page" 'Tensor forward('
echo "all passed"
