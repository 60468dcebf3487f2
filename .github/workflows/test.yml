name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15" # as users have; scripts/run.py obtains 3.14 itself
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - run: python scripts/run.py lint
        if: runner.os == 'Linux'
      # Tests that need the unpublished reference data are skipped here.
      - run: python scripts/run.py test
