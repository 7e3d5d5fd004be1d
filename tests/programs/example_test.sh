#!/usr/bin/env bash
# The training example, on the real data. With "full", also its default run.
rankwise=$1 example=$2 extent=${3:-short}
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
needs_data
train=("$example" --data "$data")

last_line() { tail -n 1 <<<"$output"; }

if [[ $extent == full ]]; then
  exits 0 "${train[@]}"
  says 'epoch=' 6
  [[ $(last_line) =~ ^test_accuracy=0\.(8[5-9]|9[0-9]) ]] || fail "it is below 85%"

  # Past the short last batch of the first epoch, on every size of world.
  exits 0 "${train[@]}" --steps 240
  expected=$(last_line)
  for size in {2..8}; do
    echo "{\"world_size\": $size}" >sim.json
    exits 0 "${train[@]}" --steps 240 --config sim.json
    says "$expected"
  done
  exits 0 "$rankwise" run -n 8 -- "${train[@]}" --steps 240
  says "$expected"
  exit
fi

exits 0 "${train[@]}" --steps 5
expected=$(last_line)
[[ $expected =~ ^test_accuracy=0\.[0-9]{4}\ weights=[0-9a-f]{64}$ ]] || fail "a malformed last line"
says $'\r' 0
exits 0 "$rankwise" run -n 2 -- "${train[@]}" --steps 5
says "$expected"
echo '{"backend": "sim", "world_size": 4, "seed": 1}' >other.json
exits 0 "${train[@]}" --steps 5 --config other.json
says "${expected#* }" 0

# After a resume or the loss of a rank, the loss names the steps that it covers.
exits 0 "${train[@]}" --steps 3 --checkpoint partial
says 'only)' 0
exits 0 "${train[@]}" --steps 5 --checkpoint partial
says ' (steps 4-5 only)'
echo '{"world_size": 3, "elastic": {"min_size": 2},
  "sim": {"faults": [{"kind": "crash", "rank": 0, "at_call": 30}]}}' >crash.json
exits 0 "${train[@]}" --steps 9 --config crash.json
kept=$(sed -n 's/^generation=1 .*step=//p' <<<"$output")
says " (steps $((kept + 1))-9 only)"

# Virtual GPUs give the same weights. Without values, they predict the same time and memory.
for strategy in replicated sharded; do
  echo '{"world_size": 2, "device": "virtual"}' >gpu.json
  exits 0 "${train[@]}" --steps 5 --strategy $strategy --config gpu.json
  says "$expected"
  predicted=$(grep '^predicted_ms=[0-9.]*[1-9][0-9]* peak_bytes=[1-9]' <<<"$output") || fail "no prediction"
  echo '{"world_size": 2, "device": "meta"}' >gpu.json
  exits 0 "${train[@]}" --steps 5 --strategy $strategy --config gpu.json
  [[ $output == "$predicted" ]] || fail "it differs from $predicted"
done

# Bad data is an error that names the file.
exits 1 "$example" --data .
says 'train-images-idx3-ubyte.gz: No such file'
head -c 100000 "$data/train-images-idx3-ubyte.gz" >train-images-idx3-ubyte.gz
exits 1 "$example" --data .
says 'train-images-idx3-ubyte.gz: the file is cut off'
ln -sf "$data"/t10k-images-idx3-ubyte.gz train-images-idx3-ubyte.gz
labels='train-labels-idx1-ubyte'
head -c -4 "$data/t10k-labels-idx1-ubyte.gz" >$labels.gz
exits 1 "$example" --data .
says "$labels.gz: the file is cut off"
rm $labels.gz
gzip -dc "$data/$labels.gz" >$labels
exits 1 "$example" --data .
says "$labels: it has 60000 labels for 10000 images"
gzip -dc "$data/t10k-labels-idx1-ubyte.gz" | head -c -1 >$labels
printf '\12' >>$labels
exits 1 "$example" --data .
says "$labels: it has the label 10"
echo "all passed"
