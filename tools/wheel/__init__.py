"""Builds the manylinux wheels: what `make wheel` and the release workflow share."""
