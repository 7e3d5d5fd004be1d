#!/usr/bin/env bash
# Every mistake of the gallery is found, every fix works, and the manual shows today's output.
#
#   gallery_test.sh SOURCE_DIR FIND_BUGS
source_dir=$1
program=$2
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

exits 0 "$program"
exits 2 "$program" no_such_mistake
says both_send_first

"$source_dir/examples/find_bugs/page.sh" "$program" >page.md
exits 0 diff "$source_dir/docs/gallery.md" page.md
echo "all passed"
