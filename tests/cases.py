"""Parametrizing a test whose matrix of cases is too large for CI."""

import itertools

import pytest


def matrix(*, ci, **values):
    """Every combination of the parameters' values. Those that `ci` does not list are marked `exhaustive`.

    `make test` runs them all. CI runs the listed ones, which must use every value of every parameter.
    """
    combinations = list(itertools.product(*values.values()))
    unknown = [case for case in ci if case not in combinations]
    assert not unknown, f"not in the matrix: {unknown}"
    for index, (name, options) in enumerate(values.items()):
        missing = [option for option in options if option not in [case[index] for case in ci]]
        assert not missing, f"CI would never run {name} = {missing}"
    cases = [pytest.param(*case, marks=() if case in ci else pytest.mark.exhaustive) for case in combinations]
    return pytest.mark.parametrize(tuple(values), cases)
