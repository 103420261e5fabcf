"""Matching a table's columns by name to those that a model was trained on."""

from typing import Any

import numpy as np

from minigrad.arrays import column_names
from minigrad.errors import DataError
from minigrad.ops.stand_in import StandIn

# The attributes in which a module keeps the names of its features and of its targets.
FEATURES, TARGETS = "_fitted_columns", "_fitted_targets"


def labels_of(data: Any) -> list[Any] | None:
    """A table's column names, or a pandas Series' index. None for anything else."""
    if isinstance(data, StandIn):
        return data.labels()
    names = column_names(data)
    names = data.index if names is None and hasattr(data, "iloc") else names
    return None if names is None else list(map(_savable, names))


def _savable(label: Any) -> Any:
    """A label that a checkpoint cannot hold, such as a date, counts as its text."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, tuple):
        return tuple(map(_savable, label))
    return label if isinstance(label, str | int | float) else str(label)


def matched(wanted: list[Any] | None, data: Any, name: str) -> Any:
    """A table, or one of its rows, with its columns in the order that training used. Other data is as it was."""
    if wanted is None or (given := labels_of(data)) is None or given == (wanted := list(map(_savable, wanted))):
        return data
    is_a_series = np.ndim(data.snapshot()) == 1 if isinstance(data, StandIn) else column_names(data) is None
    if is_a_series and (len(wanted) == 1 or (set(given).isdisjoint(wanted) and str not in map(type, given))):
        return data  # It is a column of examples, or a row with no names.
    if set(given) != set(wanted) or not len(given) == len(wanted) == len(set(wanted)):
        raise DataError(f"{name} has the columns {given}, but training has {wanted}. Select just those, once each.")
    positions = list(map(given.index, wanted))
    if isinstance(data, StandIn):
        return data.with_columns(positions)
    return data.take(positions, axis=data.ndim - 1) if hasattr(data, "iloc") else data.select(wanted)
