name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {os: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {os: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {os: macos-14, target: aarch64-apple-darwin}
          - {os: macos-14, target: x86_64-apple-darwin}
    runs-on: ${{ matrix.os }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y musl-tools
      - run: rustup toolchain install 1.95 --profile minimal --target "$TARGET" && rustup default 1.95
      - run: cargo build --locked --release --target "$TARGET"
      - run: |
          mkdir dist
          tar -czf "dist/etcdform-$GITHUB_REF_NAME-$TARGET.tar.gz" LICENSE -C "target/$TARGET/release" etcdform
      - if: runner.os == 'Linux'
        run: cp "$(scripts/package "target/$TARGET/release/etcdform")" dist/
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/*

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: |
          sha256sum etcdform* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes etcdform* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
