"""The folder that `pyguard run` puts on PYTHONPATH, so that Python runs its `sitecustomize`."""
