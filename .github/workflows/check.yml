name: Check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: .ci/run

  macos:
    runs-on: macos-14
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo build --locked
      - name: Plan for a sample inventory
        run: |
          target/debug/etcdform init -i "$RUNNER_TEMP/inventory.yml"
          target/debug/etcdform plan --offline -i "$RUNNER_TEMP/inventory.yml"
