"""Builds the native code: for setup.py, and for the tests' emulator."""
