#!/usr/bin/env bash
# examples/train_gpt: each kind of parallelism against one rank, its checkpoints and its errors.
rankwise=$1 gpt=$2 part=$3
source_tree=$(realpath "$(dirname "$0")/../..")
# shellcheck source=tests/programs/checks.sh
source "$source_tree/tests/programs/checks.sh"

# The heads, the MLP's width, the vocabulary and the layers divide by none of the meshes' axes.
echo '{"n_layer": 5, "n_embd": 20, "n_head": 5, "n_inner": 23, "n_positions": 6, "vocab_size": 131}' >model.json
seq 1000 1400 >text
options=(--model model.json --data text --batch 11 --steps 3 --log-every 1 --learning-rate 0.01)

# world MESH [BACKEND [DEVICE [SIM]]]: writes world.json. MESH is such as "dp=2,tp=2".
world() {
  local axes=${1//=/\": }
  echo "{\"world_size\": $(($(sed 's/[a-z]*=//g; s/,/*/g' <<<"$1"))), \"mesh\": {\"${axes//,/, \"}}, \"backend\": \"${2:-sim}\", \"device\": \"${3:-cpu}\", \"sim\": {${4:-}}}" >world.json
}
trains() { exits 0 "$rankwise" run --config world.json -- "$gpt" "${options[@]}" "$@"; }
refuses() { exits 1 "$gpt" --config world.json "$@"; }
figures() { grep -oP '(loss|norm)=\K[0-9.]+' <<<"$1"; }
hash() { grep -oP '^weights=\K[0-9a-f]{64}$' <<<"$output"; }
same_bits() { [[ $(hash) == "$1" ]] || fail "the weights differ from $1 with $(cat world.json)"; }
# near OUTPUT [TOLERANCE]: the last losses and norms are those of OUTPUT, up to rounding.
near() {
  paste <(figures "$1" | tail -n "$(figures "$output" | wc -l)") <(figures "$output") |
    awk -v most="${2:-2e-5}" '($1 / $2 - 1) ^ 2 > most ^ 2 { far++ } END { exit far || NR < 2 }' ||
    fail "$(cat world.json) differs from $1"
}

dense() {
  world dp=1 && trains
  alone=$output bits=$(hash)
  for mesh in dp=3 dp=2,fsdp=2; do world $mesh && trains && same_bits "$bits"; done
  world fsdp=3 tcp && trains --zero 1 && same_bits "$bits"
  world dp=2 sim virtual && trains --chunks 2 && same_bits "$bits"
  for mesh in pp=3 tp=3 cp=3 cp=2,tp=2,dp=2; do world $mesh && trains && near "$alone"; done

  world pp=2,tp=2,cp=2 && trains && near "$alone"
  bits=$(hash)
  world pp=2,tp=2,cp=2,dp=2 sim virtual && trains --chunks 2 && same_bits "$bits"
  world fsdp=2,pp=2 && trains
  bits=$(hash)
  for zero in 1 2 3; do trains --chunks 2 --zero $zero && same_bits "$bits"; done
  world fsdp=3,pp=2 sim virtual && trains --chunks 2 --zero 1 --tree-order off && near "$alone"

  world dp=1 && trains --dtype bfloat16 && near "$alone" 2e-2
  bits=$(hash)
  world fsdp=2 sim virtual && trains --dtype bfloat16 && same_bits "$bits"
}

experts() {
  world ep=1 && trains --experts 3
  alone=$output
  world ep=4 && trains --experts 3 && near "$alone" # One rank has no expert.
  world ep=2 && trains --experts 3 && near "$alone"
  bits=$(hash)
  world dp=2,ep=2 && trains --experts 3 && same_bits "$bits"
  world fsdp=2,ep=2 tcp && trains --experts 3 && same_bits "$bits"
  world fsdp=2,ep=4 && trains --experts 3 --zero 2 && near "$alone"
  world fsdp=3,ep=2 && trains --experts 3 --micro-batches 6 --tree-order off && near "$alone"
  world dp=2,fsdp=2,pp=2,tp=2,cp=2,ep=2 sim virtual
  trains --experts 3 --chunks 2 && near "$alone"

  options=(--model model.json --data text --batch 11 --log-every 1 --learning-rate 0.01 --experts 3)
  world fsdp=2,ep=2 && trains --steps 1 --checkpoint run
  world ep=4,tp=2 && trains --steps 3 --checkpoint run && says resumed_step=1 && near "$alone"
}

# loses MESH FAULT PATTERN [FLAGS]: with this fault, the job prints the pattern and the undisturbed weights.
loses() {
  world "$1" && trains --micro-batches 4 "${@:4}"
  bits=$(hash)
  rm -rf run
  world "$1" sim cpu "\"strict\": true, \"faults\": [{$2}]"
  sed -i 's/^{/{"elastic": {}, /' world.json
  exits 0 "$gpt" --config world.json "${options[@]}" --micro-batches 4 "${@:4}"
  same_bits "$bits"
  grep -q "$3" <<<"$output" || fail "it did not print $3"
}

elastic() {
  loses dp=2,pp=2 '"kind": "crash", "rank": 0, "at_call": 170' 'members=1,2,3 step=[12]'
  loses dp=2,tp=2 '"kind": "restart", "rank": 1, "at_call": 220' 'members=0,2,3,4 step=[12]'
  loses dp=2,ep=2 '"kind": "crash", "rank": 2, "at_call": 280' 'members=0,1,3 step=[12]'
  loses fsdp=2,dp=2 '"kind": "crash", "rank": 3, "at_call": 200' 'members=0,1,2 step=[12]'
  loses fsdp=3 '"kind": "crash", "rank": 1, "at_call": 260' 'back to the checkpoint of step 0' --checkpoint run
  echo '{"world_size": 4, "mesh": {"dp": 2, "ep": -1}, "elastic": {}}' >world.json
  refuses "${options[@]}" && says 'axis "ep" needs a fixed size'
}

errors() {
  world zp=2 && refuses && says 'the mesh has the axis "zp"'
  world pp=3 && refuses --chunks 2 && says '4 layers are too few for 3 stages of 2 chunks'
  world cp=3 && refuses && says '"cp" must divide --seq'
  world ep=3 && refuses && says '--micro-batches must be 3 times a power of two, but it is 8'
  world fsdp=3,ep=2 && refuses && says '"fsdp" must be a power of two, or --tree-order off'
  world dp=1
  refuses --model absent && says 'absent: it cannot be read'
  refuses --data text --seq 65 && says 'only 64 positions'
  refuses --data text --batch 2000 && says 'the data has 2005 tokens, but a batch needs 2064'
  refuses --tokens text && says 'it is a text'
  printf '\1\0\1\1' >ids && refuses --tokens ids && says 'token 1 is 257'
  printf '\1\0\0\0\2\0\0\0' >ids && refuses --tokens ids && says 'have 32 or 64 bits'
  printf '\223NUMPY\1\0' >ids && refuses --tokens ids && says 'a .npy file'
  refuses --logits absent/logits && says 'cannot be written'

  exits 0 "$gpt" --model model.json --data text --steps 010 --checkpoint run --export out
  says step=10/10
  sed 's/"n_layer": 5/"n_layer": 4/' model.json >fewer.json
  refuses --model fewer.json --data text --checkpoint run && says 'has layers=5, but this run has 4'
  printf '\1\0%.0s' {1..30} >ids
  refuses --model out --tokens ids --checkpoint other --export out && says 'would overwrite'
  cp fewer.json out/config.json && refuses --model out --tokens ids && says 'more layers than its config'
  sed 's/}/, "activation_function": "relu"}/' model.json >relu.json
  refuses --model relu.json && says '"activation_function" must be "gelu_new"'
}

# predicts MODEL MESH BATCH MICRO_BATCH ZERO CHUNKS [PLAYED]: the step is within 10% of the plan's.
predicts() {
  local dp=1 fsdp=1 pp=1 tp=1 cp=1 seq=1024 planned
  local -a axes
  IFS=, read -ra axes <<<"$2" && local "${axes[@]}"
  [[ $1 != gpt3-175b ]] || seq=2048
  exits 0 "$rankwise" plan --model "$1" --cluster h100 --gpus $((dp * fsdp * pp * tp * cp)) --seq $seq --batch "$3" \
    --micro-batch "$4" --zero "$5" --vpp "$6" --pp $pp --tp $tp --cp $cp --recompute none --sequence-parallel off --csv
  planned=$(awk -F, 'NR == 1 { for (i = 1; i <= NF; i++) at[$i] = i } NR == 2 { print $at["step_s"], $at["memory_GiB"] }' <<<"$output")
  world "$2" sim meta "\"cluster\": \"h100\"${7:+, \"play\": [$7]}"
  exits 0 "$gpt" --config world.json --model "$1" --dtype bfloat16 --tree-order off --batch "$3" \
    --micro-batches $(($3 / $4)) --zero $(($5 > 0 ? $5 : 1)) --chunks "$6"
  awk -F'[ =]' -v name="$1 $2" '{
    printf "%s: %.3f s (%+.1f%%), %.1f GiB (%+.1f%%)\n", name, $4, 100 * ($4 / $1 - 1), $6, 100 * ($6 / $2 - 1)
    exit ($4 / $1 - 1) ^ 2 > 0.01 || ($6 / $2 - 1) ^ 2 > 0.01 }' <<<"$planned $output" || fail "the plan has $planned"
}

plan() {
  echo '{"model_type": "gpt2", "n_layer": 48, "n_embd": 1600, "n_head": 25, "n_positions": 1024, "vocab_size": 50257}' >xl.json
  predicts gpt2 dp=8 512 32 0 1
  predicts gpt2 dp=4,tp=2 512 64 0 1
  predicts gpt2 fsdp=4,cp=2 512 64 3 1
  predicts xl.json fsdp=64 512 8 3 1 0
  predicts xl.json pp=4,dp=4 512 8 0 3 0,4,8,12
  predicts gpt3-175b pp=8,fsdp=16,tp=8 1536 1 1 3 "$(seq -s, 0 128 1023)"
}

# The C++ of the porting tutorial is that of its example. scripts/test-docs runs the commands.
pages() {
  output=$(awk '/^```/ { code = /cpp/; next } code && !/\.\.\./ { $1 = $1; print }' "$source_tree/docs/porting.md" |
    grep -vxFf <(awk '{ $1 = $1; print }' "$source_tree"/examples/porting/*.cpp) || true)
  [[ -z $output ]] || fail "the page has code that the example lacks"
}

"$part"
echo "all passed"
