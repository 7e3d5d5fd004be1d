# shellcheck shell=bash
# Sourced by the shell tests: a scratch folder as the working directory, and checks.
set -euo pipefail

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
output=

fail() {
  printf 'line %s: %s\n%s\n' "${BASH_LINENO[-2]}" "$1" "$output" >&2
  exit 1
}

# exits STATUS COMMAND...: runs the command, and keeps all it prints in $output.
exits() {
  local expected=$1 status=0
  shift
  output=$("$@" 2>&1) || status=$?
  [[ $status == "$expected" ]] || fail "exit status $status, not $expected: $*"
}

# says TEXT [COUNT]: that many lines of $output (one, by default) hold the text.
says() {
  [[ $(grep -cF -- "$1" <<<"$output") == "${2:-1}" ]] || fail "expected ${2:-1} line(s) with: $1"
}

# needs_data: sets $data to Fashion-MNIST's folder. Without one, it skips the test, except in CI.
needs_data() {
  data=${FASHION_MNIST_DIR:-/usr/share/datasets/fashion-mnist}
  [[ -d $data || -n ${CI:-} ]] || exit 77
}
