#!/usr/bin/env bash
# The example that trains on a mesh, against itself on one rank.
rankwise=$1
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
needs_data
train=("$2" --data "$data")

# Split sums round differently, so the loss and the accuracy are compared after a few steps.
echo '{"mesh": {"dp": 1, "pp": 1, "tp": 1}}' >one.json
exits 0 "${train[@]}" --steps 10 --config one.json
alone=$output
exits 0 "${train[@]}" --steps 10
paste <(grep -o '[0-9]\.[0-9]*' <<<"$alone") <(grep -o '[0-9]\.[0-9]*' <<<"$output") |
  awk '($1 - $2) ^ 2 < 1e-6 { near++ } END { exit near != 2 }' || fail "one rank gave $alone"
simulated=$output
exits 0 "$rankwise" run -n 8 -- "${train[@]}" --steps 10
[[ $output == "$simulated" ]] || fail "the simulator gave $simulated"

exits 0 "${train[@]}"
[[ $output =~ test_accuracy=0\.(8[5-9]|9) ]] || fail "it is below 85%"
echo "all passed"
