import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun import InputError
from samerun.data.packing import Packer


def as_lists(rows):
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_small_case_row_by_row(kind):
    documents = [kind([1, 2, 3]), kind([10, 11, 12, 13, 14, 15, 16]), kind([20, 21])]
    assert as_lists(Packer(4).pack(documents)) == [
        {"tokens": [1, 2, 14, 15], "targets": [2, 3, 15, 16], "positions": [0, 1, 0, 1]},
        {"tokens": [10, 11, 12, 13], "targets": [11, 12, 13, 14], "positions": [0, 1, 2, 3]},
        {"tokens": [20, 0, 0, 0], "targets": [21, -100, -100, -100], "positions": [0, 0, 1, 2]},
    ]


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(lengths=st.lists(st.integers(2, 40), max_size=20), context=st.integers(1, 16))
def test_every_step_inside_a_document_is_a_target_once_and_sees_only_its_own_past(lengths, context):
    documents = [[100 * (number + 1) + place for place in range(n)] for number, n in enumerate(lengths)]
    steps = Counter()
    for row in as_lists(Packer(context).pack(documents)):
        assert len(row["tokens"]) == context
        for i, (token, target, position) in enumerate(zip(*row.values(), strict=True)):
            assert 0 <= position <= i
            if target != -100:
                steps[token, target] += 1
                assert position == token % 100 % context
                assert row["tokens"][i - position : i + 1] == list(range(token - position, token + 1))
    assert steps == Counter(step for document in documents for step in pairwise(document))


def test_rows_of_mixed_documents_are_nearly_full():
    generator = random.Random(0)
    lengths = [2 + int(generator.lognormvariate(4, 1)) for _ in range(20_000)]
    packer = Packer(256)
    rows = [sum(piece.length for piece in row) for row in packer.fill(packer.cut(lengths))]
    assert max(rows) == 256
    assert sum(rows) == sum(lengths) - len(lengths)
    assert sum(rows) / (256 * len(rows)) > 0.995


def test_a_document_with_nothing_to_predict_is_not_dropped_silently():
    with pytest.raises(InputError, match="Document 1 has 1 token"):
        Packer(4).pack([[1, 2], [3]])


@pytest.mark.parametrize("context", [0, -1, 2.0, True])
def test_a_bad_context_is_refused(context):
    with pytest.raises(InputError, match="whole number from 1"):
        Packer(context)
