#!/usr/bin/env bash
# Prints docs/gallery.md: each mistake's comment, its source, and what the program says to it.
#
#   examples/find_bugs/page.sh build/release/bin/find_bugs >docs/gallery.md
set -euo pipefail
program=$1
here=$(dirname "$0")

cat <<'END'
# A gallery of mistakes

Look here for a mistake like yours, with the error that the simulator gives it. [Finding bugs](finding-bugs.md) explains
the errors, and [the gallery for PyTorch](gallery-pytorch.md) has the mistakes of Python scripts.

Each function below makes one mistake, and avoids it if `fixed` is true. The program `find_bugs NAME` runs both forms.
It prints the mistake's error, and fails unless the fix works. The line numbers refer to the files in
[`examples/find_bugs`](../examples/find_bugs).

<!-- examples/find_bugs/page.sh makes this page from the sources and their output, and a test compares them. -->
END

# section NAME: prints a heading if the mistake is the first of its kind.
section() {
  case $1 in
    both_send_first) printf '\n## Hangs\n' ;;
    swapped_calls) printf '\n## Wrong results\n' ;;
    lucky_timing) printf '\n## Bad timing and failures\n' ;;
    missing_wait)
      printf '\n## Streams\n\n'
      echo "Here \`gpus(n)\` is a config of n ranks with [virtual GPUs](virtual-gpu.md)."
      ;;
  esac
}

names=$("$program" | sed -n 's/^== //p')
for name in $names; do
  section "$name"
  awk -v start="void $name(" '
    /^\/\/\// { text = text substr($0, 5) "\n"; next }
    index($0, start) == 1 { printf "\n### %s\n```cpp\n", text; inside = 1 }
    inside { print }
    inside && /^}/ { print "```"; exit }
    { text = "" }' "$here"/*.cpp
  printf '\n%s\n' '```console'
  echo "\$ build/bin/find_bugs $name"
  "$program" "$name"
  echo '```'
done
