name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
        with:
          python: "3.11"
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: docs
          path: build/docs

  wheel:
    # A wheel needs a glibc as new as the one that it was built with, so this is the oldest runner.
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "2.6.0" }
          - { python: "3.11", torch: "2.6.0 2.16.0" }
          - { python: "3.12", torch: "2.16.0" }
          - { python: "3.13", torch: "2.16.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/tools
        with:
          python: ${{ matrix.python }}
      - run: .ci/wheel ${{ matrix.torch }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
