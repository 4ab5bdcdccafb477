"""No first hint is wrong, and no fix spoils labels unless it is marked as one reading."""

import random
import re

import pytest
import torch

from pyguard_kernels.diagnosis.hints import causes_of, hints_for
from pyguard_kernels.runtime.reading import find_offenders
from tests.diagnosis.generators import GENERATORS, IGNORED, Made, any_op, draw, size
from tests.diagnosis.helpers import rows

pytestmark = pytest.mark.exhaustive

ROUNDS = 150
IS_ONE_READING = re.compile(r"\b([Ii]f|Either|may be)\b")
# Causes whose hint has no "if", and what a user who follows it gets.
FIXES = {
    "binary_0_255": lambda t, n: (t > 127).long(),
    "void_label": lambda t, n: t.masked_fill(t >= 255, IGNORED),
    "minus_one": lambda t, n: t.masked_fill(t == -1, IGNORED),
    "torch_ignore_value": lambda t, n: t,
    "spread_grey_levels": lambda t, n: (t / (255 / (n - 1))).round().long(),
    "nearly_whole": lambda t, n: t.round().long(),
    "byte_scale": lambda t, n: t / 255,
    "head_too_small": lambda t, n: t,
}
CLAIM_NOTHING_FOR_SURE = {
    "one_value_too_many",
    "more_classes_than_outputs",
    "another_scale",
    "outside_the_grid",
    "table_smaller_than_vocabulary",
    "id_equals_table_size",
    "absent_class",
}


def failures(make, rounds=ROUNDS):
    for seed in range(rounds):
        torch.manual_seed(seed)
        made = make(random.Random(seed))
        if facts := find_offenders(made.values, made.rule):
            yield seed, made, causes_of(made.rule, facts), hints_for(made.rule, facts)


@pytest.mark.parametrize("name", GENERATORS)
def test_the_first_hint_names_the_cause_or_claims_none(name):
    named = total = 0
    for seed, made, causes, hints in failures(GENERATORS[name]):
        is_named = any(words in hints[0] for words in made.right)
        is_open = not causes or (
            next(iter(causes)) in CLAIM_NOTHING_FOR_SURE and IS_ONE_READING.search(hints[0])
        )
        is_named_next = any(words in hint for hint in hints for words in made.right)
        assert is_named or is_open or (is_named_next and IS_ONE_READING.search(hints[0])), (
            seed,
            hints,
        )
        named, total = named + is_named, total + 1
    assert total >= ROUNDS / 3 and named >= 0.9 * total


@pytest.mark.parametrize("name", GENERATORS)
def test_a_fix_restores_the_labels_or_is_one_reading_among_several(name):
    for seed, made, causes, hints in failures(GENERATORS[name]):
        if made.truth is None or not causes:
            continue
        cause = next(iter(causes))
        if cause in FIXES:
            mended = FIXES[cause](made.values, made.rule.high + 1)
            assert torch.equal(mended, made.truth), (seed, hints)
        elif cause == "few_bad_labels":
            is_kept = made.values <= made.rule.high
            is_right = torch.equal(made.values[is_kept], made.truth[is_kept])
            assert is_right or "If many samples" in hints[0], (seed, hints)
        else:
            assert IS_ONE_READING.search(hints[0]), (seed, hints)


def corrupted(rng):
    n = size(rng)
    values = draw(rng, range(n)).clone()
    flat = values.view(-1)
    count = max(1, int(len(flat) * rng.choice([0, 1e-3, 0.02, 0.3])))
    low, high = rng.choice([(n, 5000), (-5000, 5000), (300, 10**6), (-90, -1)])
    flat[torch.randperm(len(flat))[:count]] = torch.randint(low, high, (count,))
    return Made(values, rng.choice([any_op(rng, n), rows(n)]), ())


def test_random_corruption_is_given_no_cause_as_certain():
    # Noise over a wide range is, by its values, the same thing as an image.
    allowed = CLAIM_NOTHING_FOR_SURE | {"few_bad_labels", "few_bad_ids", "an_image"}
    for seed, _, causes, hints in failures(corrupted, 1500):
        first = next(iter(causes), None)
        assert hints and (first in allowed or not first or " If " in hints[0]), (seed, hints)
        assert "subtract 1" not in hints[0] or "readings" in hints[0], (seed, hints)


def test_zero_is_seldom_said_never_to_occur_where_it_does():
    def with_zero(rng):
        n = size(rng)
        return Made(draw(rng, range(n + 1)), any_op(rng, n), ())

    said = ["never occurs" in hints[0] for _, _, _, hints in failures(with_zero, 1000)]
    assert sum(said) < 0.03 * len(said)
