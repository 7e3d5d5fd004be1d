name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  debian:
    runs-on: ubuntu-latest
    timeout-minutes: 90 # With empty caches.
    container:
      image: debian:12
      options: --init --privileged # For network namespaces, and ThreadSanitizer's address layout.
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/rankwise
          key: debian-${{ github.sha }}
          restore-keys: debian-
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" && .ci/run

  conda:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-file: environment.yml
      - run: CI=false scripts/test # A newer compiler's new warning is no error.
        shell: bash -el {0}
