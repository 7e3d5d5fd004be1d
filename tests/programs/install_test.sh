#!/usr/bin/env bash
# Installs a build, and builds the README's program against it, outside the tree.
source_tree=$1 build_tree=$2 compiler=$3
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

exits 0 cmake --install "$build_tree" --prefix "$PWD/first"
mv first prefix # An installation can be moved.
exits 0 prefix/bin/rankwise --version
output=$(grep -rE '#include.*(detail/|boost|fmt|cuda|nccl|openssl)' prefix/include) &&
  fail "a public header includes a private one"

mkdir project
cp "$source_tree/tests/consumer/CMakeLists.txt" project
# shellcheck disable=SC2016  # These backticks are Markdown's.
sed -n '/^```cpp$/,/^```$/{/^```/!p}' "$source_tree/README.md" >project/main.cpp
(cd prefix/include && find rankwise -name '*.hpp' -printf '#include <%p>\n') >project/headers.cpp
exits 0 cmake -S project -B build -DCMAKE_PREFIX_PATH="$PWD/prefix" -DCMAKE_CXX_COMPILER="$compiler"
exits 0 cmake --build build
exits 0 prefix/bin/rankwise run -n 4 -- build/consumer
says 'sum = 10' 4

# Too little memory for the ranks' stacks is an error that says so. The program does not catch it.
exits 134 bash -c 'ulimit -c 0 -s 8192 -v 400000; RANKWISE_WORLD_SIZE=200 exec build/consumer'
says '200 ranks need a thread each, but the system allowed only'

# ThreadSanitizer sees how ranks take turns, though the library was built without it.
exits 0 cmake -S project -B tsan -DCMAKE_PREFIX_PATH="$PWD/prefix" -DCMAKE_CXX_COMPILER="$compiler" \
  -DCMAKE_CXX_FLAGS=-fsanitize=thread
exits 0 cmake --build tsan
exits 0 prefix/bin/rankwise run --config "$source_tree/configs/sim4.json" -- tsan/consumer
says 'sum = 10' 4
echo "all passed"
