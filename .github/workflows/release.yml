# Builds a wheel for each supported Python, by the recipe in pyproject.toml, and the sdist.
# A published GitHub release also sends them to PyPI; a run started by hand does not.
name: Release

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # One job for every Python, so that the kernels are compiled once and only the bindings again.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      # cibuildwheel copies the checkout into its container, and this program with it.
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: ${{ github.workspace }}/build/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: python -m pip install -r requirements/release.txt
      - run: python -m cibuildwheel --output-dir dist
      - run: python -m build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  publish:
    if: github.event_name == 'release'
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # PyPI's trusted publishing, in place of a stored token
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
