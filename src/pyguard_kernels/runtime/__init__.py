"""The way from a check to the native code, and from a native result back to an error."""
