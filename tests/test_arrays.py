"""Data as people hold it becomes the same array, or gets a message."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from minigrad import Tensor
from minigrad.errors import (
    DataError,
    DTypeError,
    ShapeError,
)


@pytest.mark.parametrize(
    "data",
    [
        [[1, 0.5], [0, 2.0]],
        np.array([[1, 0.5], [0, 2]], ">f8"),
        np.array([[1, 0.5], [0, 2]], object),
        np.ma.array([[1, 0.5], [0, 2]]),
        pd.DataFrame({"a": [True, False], "b": [0.5, 2]}, index=["x", "y"]),
        pd.DataFrame({"a": [1, 0], "b": [0.5, 2]}).convert_dtypes(),
        pd.DataFrame({"a": pd.Categorical([1, 0]), "b": [0.5, 2]}),
    ],
)
def test_data_is_accepted_however_it_is_held(data):
    assert_array_equal(Tensor(data, requires_grad=True).numpy(), np.array([[1, 0.5], [0, 2]]), strict=True)


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        ([1, "2"], DTypeError, "'2' in row 1.*pd.to_numeric"),
        (pd.DataFrame({"mass": [1, 2], "sex": ["m", "f"]}), DTypeError, "column 'sex'.*get_dummies"),
        (pd.Series(["1.5", "2", "#DIV/0!"]), DTypeError, "'#DIV/0!' in row 2"),
        ([1, None], DTypeError, "None in row 1"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), DTypeError, "datetime"),
        ([[1], [1, 2]], ShapeError, "unequal length"),
        (np.ma.array([1, 2], mask=[0, 1]), DataError, "masked"),
    ],
)
def test_data_that_is_not_numbers_is_refused(data, error, words):
    with pytest.raises(error, match=words):
        Tensor(data, dtype=float)
