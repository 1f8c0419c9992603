name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read
  actions: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: scripts/lint

  backend:
    name: ${{ matrix.backend }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04]
        backend: [xnnpack, arm, vgf, qnn, coreml, cadence, cortex_m, openvino]
        include:
          # Only macOS has the real Core ML runtime.
          - os: macos-15
            backend: coreml
    env:
      BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - if: runner.os == 'Linux'
        run: scripts/install-toolchains "$BACKEND"
      - run: scripts/test --backend "$BACKEND"
      # A process that has loaded the runtime cannot fork there, so these must use a fresh one.
      - if: runner.os == 'macOS'
        run: scripts/test tests/core/cli/test_fresh_process.py
      - if: ${{ !cancelled() }}
        run: scripts/suite "$BACKEND" >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: suite-${{ matrix.backend }}-${{ matrix.os }}
          path: build/suite
      - name: Compare with main
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        env:
          GH_TOKEN: ${{ github.token }}
          RESULTS: suite-${{ matrix.backend }}-${{ matrix.os }}
        run: |
          last=$(gh run list --workflow ci.yml --branch main --status success --limit 1 --json databaseId --jq '.[0].databaseId')
          if ! gh run download "$last" --name "$RESULTS" --dir build/main; then
            echo "::warning::main has no results for $RESULTS to compare with"
            exit
          fi
          source scripts/setup "dev,$BACKEND"
          lowerdeck suite compare "build/main/$BACKEND" "build/suite/$BACKEND" | tee -a "$GITHUB_STEP_SUMMARY"

  aarch64:
    name: xnnpack on aarch64, in QEMU
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: scripts/install-toolchains aarch64
      - run: scripts/test -m slow tests/xnnpack/test_aarch64.py
      - if: ${{ !cancelled() }}
        run: |
          source scripts/setup suite
          lowerdeck suite --backend aarch64 --jobs "$(nproc)" --output build/suite >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: suite-aarch64
          path: build/suite
