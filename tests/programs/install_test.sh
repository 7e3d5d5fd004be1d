#!/usr/bin/env bash
# Users' projects outside the tree: the README's against an installation, and the virtual GPU's
# and a backend against the archive that cpack makes. scripts/test-docs runs the manual's examples.
source_tree=$1 build_tree=$2
export CXX=$3
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
# shellcheck source=tests/programs/pages.sh
source "$(dirname "$0")/pages.sh"

# start FOLDER: a new project, for a user whose ~/.local is that installation.
start() {
  export HOME=$scratch/$1
  export PATH=$HOME/.local/bin:$PATH
  cd "$HOME"
}

exits 0 cmake --install "$build_tree" --prefix "$PWD/first"
mkdir readme
mv first readme/.local # An installation can be moved.
start readme
output=$(grep -rE '#include.*(detail/|boost|fmt|cuda|nccl|openssl)' .local/include) &&
  fail "a public header includes a private one"

page=$source_tree/README.md
unpack "$page"
(cd .local/include && find rankwise -name '*.hpp' -printf '#include <%p>\n') >>app.cpp
exits 0 cmake -B build
exits 0 cmake --build build
exits 1 build/ring_test
says 'deadlock: ranks 0-3'
cp -r .local/share/rankwise/configs .
for world in sim4 tcp4; do
  exits 0 rankwise run --config "configs/$world.json" -- build/app
  says 'sum = 10' 4
done

# Too little memory for the ranks' stacks is an error that says so.
exits 1 bash -c 'ulimit -s 8192 -v 400000; RANKWISE_WORLD_SIZE=200 exec build/app'
says '200 ranks need a thread each, but the system allowed only'

# ThreadSanitizer sees how ranks take turns, though the library was built without it.
exits 0 cmake -B tsan -DCMAKE_CXX_FLAGS=-fsanitize=thread
exits 0 cmake --build tsan --target app
for _ in {1..20}; do # Some orders of the threads are rare.
  exits 0 rankwise run --config configs/sim4.json -- tsan/app
  says 'sum = 10' 4
done
cp "$source_tree/tests/programs/tsan_program.cpp" app.cpp
exits 0 cmake --build tsan --target app
exits 0 tsan/app

cd "$scratch"
exits 0 cpack --config "$build_tree/CPackConfig.cmake" -B archive
rm -r readme
mkdir -p unpacked/.local
tar -xf archive/rankwise-*.tar.gz --strip-components 1 -C unpacked/.local
start unpacked

page=$source_tree/docs/virtual-gpu.md
cp -r "$source_tree/examples/double_buffer" gpu
block "$page" 'TEST(Model,' >gpu/model_test.cpp
block "$page" 'add_executable(model_test' >>gpu/CMakeLists.txt
exits 0 cmake -S gpu -B gpu/build
exits 0 cmake --build gpu/build --target model_test
exits 0 gpu/build/model_test
sed -i '/unused_\[slot\].record/d' gpu/model.hpp
exits 0 cmake --build gpu/build --target double_buffer
echo '{"backend": "sim", "device": "virtual"}' >virtual.json
exits 1 rankwise run -n 4 --config virtual.json -- gpu/build/double_buffer
shows "$page" 'kernel "multiply"'

exits 0 cmake -S "$source_tree/examples/own_backend" -B own
exits 0 cmake --build own
exits 0 own/own_backend
says 'sum = 10' 4

# A compiler in a conda environment links that environment's OpenSSL, though the system has one.
cached() { sed -n "s/^$2:[A-Z]*=//p" "$1/CMakeCache.txt"; }
mkdir -p conda/{bin,conda-meta,lib}
printf '#!/usr/bin/env bash\nexec %q "$@"\n' "$CXX" >conda/bin/c++
chmod +x conda/bin/c++
ln -s "$(cached own OPENSSL_CRYPTO_LIBRARY)" conda/lib/libcrypto.so
exits 0 env CXX="$PWD/conda/bin/c++" cmake -S "$source_tree/examples/own_backend" -B in-conda
output=$(cached in-conda OPENSSL_CRYPTO_LIBRARY)
says "$PWD/conda/lib/libcrypto.so"
echo "all passed"
