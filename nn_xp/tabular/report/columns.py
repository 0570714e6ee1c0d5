"""How each column was read, in words."""

from itertools import groupby
from operator import itemgetter

import numpy as np

from ..encoders.encoding import Encoding
from ..parsing.schema import Schema


def readings(schema: Schema, encoding: Encoding, has_groups: bool) -> list[str]:
    layout, found = schema.layout, [column.describe() for column in schema.columns]
    of_numbers = layout.number_column[encoding.dense_column]
    for key in encoding.keys:
        is_groups, count = has_groups and key is encoding.keys[-1], f"{len(key.known):,}"
        for i in {*layout.number_column[key.numbers], *(layout.term_column[t] for t in key.terms)}:
            found[i] += f"; marks {count} groups" if is_groups else f"; also {count} codes"
    for place in np.flatnonzero(directions := encoding.number_directions):
        barred = "fall" if directions[place] > 0 else "rise"
        found[of_numbers[place]] += f"; predictions never {barred} with it"
    if differences := encoding.differences:
        pairs = np.unique(of_numbers[np.c_[differences.first, differences.second]], axis=0)
        for first, own in groupby(pairs[pairs[:, 0] != pairs[:, 1]].tolist(), itemgetter(0)):
            others = ", ".join(schema.name(second) for _, second in own)
            found[first] += f"; also its difference from {others}"
    return found
