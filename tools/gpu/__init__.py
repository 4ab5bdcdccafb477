"""`make gpu`: builds, tests, sanitises and benchmarks on a GPU, to one deadline, with no network.

stages.py says what runs and in which order. runner.py starts a stage's workers and replaces those
that die, and records.py keeps what they find. worker.py is the process that runs the cases, and
journal.py is how workers share them out and report on them.
"""
