# The commands of docs/contributing.md. No job needs SGX or KVM.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  xtask:
    name: ${{ matrix.task }}
    runs-on: ubuntu-latest
    # In Debian, apt's configuration names the mirror for QEMU and the kernels. The tests that
    # profile a program on the runner's own kernel need the privileges and the PID namespace.
    container:
      image: rust:1.95-bookworm
      options: --privileged --pid=host
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        task: [test, matrix, dist, "test --long ::long::"]
        weekly:
          - ${{ github.event_name == 'schedule' || github.event_name == 'workflow_dispatch' }}
        exclude:
          - { task: "test --long ::long::", weekly: false }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/sgxprof
          key: set-up-${{ strategy.job-index }}-${{ hashFiles('xtask/**') }}
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add rustfmt clippy rust-src
      - run: cargo xtask ${{ matrix.task }}
      - if: matrix.task == 'dist'
        uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist
