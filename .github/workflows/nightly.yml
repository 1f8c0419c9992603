name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suite:
    name: ${{ matrix.backend }}, shard ${{ matrix.shard }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        backend: [xnnpack, arm, vgf, qnn, coreml, cadence, cortex_m, openvino]
        shard: [1, 2, 3, 4]
    env:
      BACKEND: ${{ matrix.backend }}
      SHARD: ${{ matrix.shard }}/4
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: scripts/install-toolchains "$BACKEND"
      - run: scripts/suite "$BACKEND" --wheel --shard "$SHARD"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: suite-${{ matrix.backend }}-${{ matrix.shard }}
          path: build/suite/${{ matrix.backend }}

  summary:
    needs: suite
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - uses: actions/download-artifact@v4
        with:
          pattern: suite-*
          path: build/shards
      - run: |
          source scripts/setup suite
          lowerdeck suite merge build/shards/* --output build/suite >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: merged
          path: build/suite

  long-tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: scripts/install-toolchains && scripts/install-toolchains aarch64 speech
      - run: scripts/test -m slow

  newest:
    name: the newest torch and ExecuTorch
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: scripts/install-toolchains xnnpack
      - run: scripts/test-newest

  fuzz:
    name: fuzz ${{ matrix.flow }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: xnnpack, flow: xnnpack-fp32 }
          - { backend: arm, flow: ethos-u55 }
          - { backend: arm, flow: ethos-u85 }
          - { backend: qnn, flow: qnn-fp16 }
          - { backend: coreml, flow: coreml-fp16 }
          - { backend: cadence, flow: cadence-int8 }
          - { backend: cortex_m, flow: cortex-m-int8 }
          - { backend: openvino, flow: openvino-fp32 }
    env:
      BACKEND: ${{ matrix.backend }}
      FLOW: ${{ matrix.flow }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: scripts/suite "$BACKEND" --flow "$FLOW" --fuzz 2000 --seed "$((GITHUB_RUN_NUMBER * 2000))" >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() && matrix.backend == 'arm' }}
        run: scripts/suite arm --flow "$FLOW" --cases "lowerdeck.suite.cases.windows:cases:$((GITHUB_RUN_NUMBER * 1000)),1000" --output build/suite/windows >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: fuzz-${{ matrix.flow }}
          path: build/suite

  operators:
    name: PyTorch's operator database on ${{ matrix.flow }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: xnnpack, flow: xnnpack-fp32 }
          - { backend: arm, flow: ethos-u85 }
    env:
      BACKEND: ${{ matrix.backend }}
      FLOW: ${{ matrix.flow }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: scripts/suite "$BACKEND" --flow "$FLOW" --opinfo >> "$GITHUB_STEP_SUMMARY"

  causal-types:
    name: transformers' causal model types
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/python
      - run: |
          source scripts/setup dev
          python -m benchmarks.causal_types --table docs/support/language-models.md
      - if: ${{ !cancelled() }}
        run: cat docs/support/language-models.md >> "$GITHUB_STEP_SUMMARY"
