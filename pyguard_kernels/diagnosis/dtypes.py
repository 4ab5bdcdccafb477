"""The report for a tensor of the wrong dtype."""

from collections.abc import Sequence

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.hints import hints_for
from pyguard_kernels.diagnosis.message import compose, describe_tensor, found
from pyguard_kernels.diagnosis.report import Report


def explain_dtype(
    cast: Rule,
    dtype: str,
    wanted: Sequence[str],
    *,
    everything: Facts | None,
    lost: Facts | None,
    bad_ids: tuple[Rule, Facts] | None,
    where: Where,
) -> Report:
    """`everything` surveys the tensor, and `lost` is what the cast to `wanted[0]` would change."""
    hints = hints_for(cast, lost) if lost else [f"the cast to {wanted[0]} is lossless"]
    report = Report("dtype", cast.op, cast.name, hints=hints)
    rows = [describe_tensor(cast, everything)] if everything else []
    rows += [found(cast, lost)] if lost else []
    return compose(
        report, f"{cast.name} has dtype {dtype}, expected {' or '.join(wanted)}", rows, where
    )
