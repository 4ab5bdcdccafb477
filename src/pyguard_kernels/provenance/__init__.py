"""Traces a failure back to the samples of a data set, and to their files.

Each batch is summarised where it is collated (`contents`), and the latest summaries are kept
(`history`). A failure's facts are held against them (`evidence`), and only then are the samples'
files looked for (`files`). `guarding/samples.py` turns this on.
"""
