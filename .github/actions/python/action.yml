name: Python
description: Installs Python, and restores the packages that scripts/setup downloaded before.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    # PyPI's torch for Linux brings gigabytes of CUDA, which nothing here uses.
    - run: |
        echo "UV_CACHE_DIR=$RUNNER_TEMP/uv" >> "$GITHUB_ENV"
        echo "UV_TORCH_BACKEND=cpu" >> "$GITHUB_ENV"
      shell: bash
    # Nearly all of it is torch, so the jobs of a system share one cache, which fits the quota.
    - uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/uv
        key: uv-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('constraints.txt', 'pyproject.toml') }}
