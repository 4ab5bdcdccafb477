"""Asks torch a question from inside one of its own calls."""

import torch


def answer_inside(run, question):
    """What `question()` gives inside a function that `run(function, x)` calls."""
    answers = []
    run(lambda x: answers.append(question()) or x.sum(), torch.ones(2))
    return answers[0]
