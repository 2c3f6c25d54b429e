name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    name: Every check, on x86-64 Debian
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      options: --privileged --init # the tests of two ranks make network namespaces
    steps:
      - uses: actions/checkout@v6
      - name: Leave room for the memory maps of GCC 12's sanitizers
        run: echo 28 > /proc/sys/vm/mmap_rnd_bits
      - run: .ci/run

  arm:
    name: The tests, on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Test, skipping what needs network namespaces
        run: env -u CI make test

  windows:
    name: An install and the portable tests, on Windows
    runs-on: windows-2025
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install . hypothesis pytest pytest-timeout pytest-xdist safetensors torch transformers
      - run: python tests/package/check_installed.py
      - run: python -m pytest -n auto -m "not slow" tests/backends tests/cli/test_batch.py
