import pytest

from pyguard_kernels.diagnosis.evidence import Where
from pyguard_kernels.diagnosis.shapes import explain_class_target_shape, explain_shape


@pytest.mark.parametrize(
    ("logits", "target", "words"),
    [
        ((2, 3, 2, 2), (2, 1, 2, 2), ["squeeze(1)"]),
        ((1, 19, 512, 512), (1, 1, 512, 512), ["squeeze(1)"]),
        ((8, 19, 64, 64), (8, 64, 64, 1), ["squeeze(3)"]),
        ((32, 10), (32, 1), ["squeeze(1)"]),
        ((1, 2, 2, 2), (1, 2, 2, 3), ["RGB"]),
        ((8, 21, 64, 64), (8, 3, 64, 64), ["RGB"]),
        ((8, 3, 64, 64), (8, 64, 64, 3), ["argmax(-1)", "RGB"]),
        ((32, 10), (32, 10), ["argmax(1)"]),
        ((4, 128, 50257), (4, 128), ["transpose(1, 2)"]),
        ((8, 64, 64, 19), (8, 64, 64), ["movedim(-1, 1)"]),
        ((512, 50257), (4, 128), ["reshape(-1)"]),
        ((4, 127, 50257), (4, 128), ["shift"]),
        ((1, 19, 64, 64), (64, 64), ["target[None]"]),
        ((32,), (32,), ["with_logits"]),
        ((128, 10), (32,), ["batch of 128"]),
        ((8, 19, 128, 128), (8, 512, 512), ["interpolate"]),
        ((8, 19, 48, 64), (8, 64, 48), ["swapped"]),
        ((8, 19, 48, 64), (5, 7), []),
        ((), (3,), []),
    ],
)
def test_class_targets(logits, target, words):
    report = explain_class_target_shape("cross_entropy", logits, target, Where())
    assert report.kind == "shape" and f"target has shape {target}" in report.message
    assert len(report.hints) == len(words)
    assert all(word in hint for word, hint in zip(words, report.hints, strict=True))


@pytest.mark.parametrize(
    ("op", "name", "shape", "expected", "words"),
    [
        ("cross_entropy", "weight", (18,), (19,), "each of the 19 classes"),
        ("cross_entropy", "weight", (1, 19), (19,), "flatten"),
        ("binary_cross_entropy", "target", (32,), (32, 1), "unsqueeze(1)"),
        ("binary_cross_entropy", "target", (32, 1), (32,), "target.squeeze(1)"),
        ("binary_cross_entropy", "target", (8, 64, 64), (8, 1, 64, 64), "unsqueeze(1)"),
        ("binary_cross_entropy", "target", (32,), (32, 2), "cross_entropy"),
        ("binary_cross_entropy_with_logits", "pos_weight", (3,), (8, 3, 9, 9), "view(3, 1, 1)"),
    ],
)
def test_weights_and_elementwise_targets(op, name, shape, expected, words):
    (hint,) = explain_shape(op, name, shape, expected, Where()).hints
    assert words in hint


def test_unrelated_shapes_get_no_hint():
    assert explain_shape("binary_cross_entropy", "target", (5,), (7, 3), Where()).hints == []
