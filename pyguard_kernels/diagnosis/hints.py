"""Likely causes, likeliest first."""

from pyguard_kernels.diagnosis.evidence import Facts, Rule


def hints_for(rule: Rule, facts: Facts) -> list[str]:
    return []
