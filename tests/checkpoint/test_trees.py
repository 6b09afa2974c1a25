import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun
from samerun.checkpoint import trees

TEXT = st.text("a0/$") | st.sampled_from(["$tensor", "$dict", "$float"])
KEYS = st.none() | st.integers() | TEXT | st.binary(max_size=3) | st.tuples(st.integers(0, 1), TEXT)
NUMBERS = st.floats(width=32).map(np.float32) | st.floats().map(np.float64) | st.integers(0, 2**64 - 1).map(np.uint64)
ROWS = st.lists(st.integers(0, 99), max_size=2)
ARRAYS = ROWS.map(torch.tensor) | ROWS.map(lambda row: np.array(row, np.uint32))
TREES = st.recursive(
    KEYS | st.booleans() | st.floats() | NUMBERS | ARRAYS | st.sets(st.integers(0, 7)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS | TEXT, inner),
    max_leaves=12,
)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(TREES)
def test_tree_comes_back_from_strict_json_with_its_types(tree):
    tensors = {}

    def keep(name, tensor):
        assert name not in tensors
        tensors[name] = tensor

    text = json.dumps(trees.encode(tree, "state", keep), allow_nan=False)
    assert repr(trees.decode(json.loads(text), tensors.get)) == repr(tree)


def test_what_would_need_pickling_is_refused_by_name():
    with pytest.raises(samerun.InputError, match="hooks/a/1 is a object"):
        trees.encode({"a": [0, object()]}, "hooks", print)
