# shellcheck shell=bash
# Sourced, after checks.sh, by the tests that build a page's files in a way of their own, or compare its
# excerpts with an example. scripts/test-docs runs the pages' commands.

# block PAGE TEXT: prints the page's first fenced block that holds the text.
block() {
  awk -v text="$2" '
    /^```/ && inside && index(lines, text) { printf "%s", lines; found = 1; exit }
    /^```/ { inside = !inside; lines = ""; next }
    { lines = lines $0 "\n" }
    END { exit !found }' "$1" || fail "$1 has no block with: $2"
}

# unpack PAGE: saves each block whose first line is a comment with a file's name. All C++ must have one.
unpack() {
  awk '
    /^```/ { language = inside ? "" : substr($0, 4); inside = !inside; first = inside; file = ""; next }
    first && /^(\/\/|#) [A-Za-z_]+\.[a-z]+$/ { file = $2 }
    first && language == "cpp" && !file { exit 1 }
    { first = 0 }
    file { print >file }' "$1" || fail "$1 has C++ without a file's name"
}

# shows PAGE TEXT: $output has each line of the page's block that holds the text.
shows() {
  local lines line
  lines=$(block "$1" "$2")
  while IFS= read -r line; do
    # shellcheck disable=SC2154  # checks.sh sets it.
    [[ $output == *"$line"* ]] || fail "$1 shows a line that was not printed: $line"
  done <<<"$lines"
}
