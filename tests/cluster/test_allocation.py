from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helmeff_ray.cluster.allocation import assign, shape_on
from helmeff_ray.targets.gpus import datasheet, is_of_type

NODES = {"a": 8, "b": 8, "c": 8}


@pytest.mark.parametrize(
    ("sizes", "tp", "pp", "spread", "shape"),
    [
        ([8, 8, 8, 8], 8, 3, False, (8, 8, 8)),
        ([8, 8], 2, 2, False, (4,)),
        ([8, 8], 2, 2, True, (2, 2)),
        ([8], 2, 2, True, (4,)),
        ([6, 6], 4, 2, False, (4, 4)),
        ([4, 4], 8, 1, False, (4, 4)),
        ([8, 8], 8, 3, False, None),
    ],
)
def test_tensor_parallel_groups_stay_on_one_node_where_they_fit(sizes, tp, pp, spread, shape):
    assert shape_on(sizes, tp, pp, spread) == shape


def test_small_targets_do_not_take_the_node_that_a_large_one_waits_for():
    queue = [("large", (8,)), *((f"small{index}", (1,)) for index in range(9))]
    granted = dict(assign(queue, NODES, {"a": 7, "b": 2, "c": 0}, whole_nodes=False))
    assert granted == {"small0": ["b"], "small1": ["b"]}


@given(
    free=st.fixed_dictionaries({name: st.integers(0, 8) for name in NODES}),
    shapes=st.lists(st.sampled_from([(1,), (2,), (4,), (8,), (8, 8), (2, 2)]), max_size=12),
    whole_nodes=st.booleans(),
)
def test_no_gpu_is_given_twice(free, shapes, whole_nodes):
    used = Counter()
    for index, nodes in assign(list(enumerate(shapes)), NODES, free, whole_nodes):
        assert len(set(nodes)) == len(shapes[index])
        used.update({node: 8 if whole_nodes else ranks for node, ranks in zip(nodes, shapes[index], strict=True)})
    assert all(used[node] <= free[node] for node in NODES)


def test_gpu_types_match_by_whole_words():
    assert is_of_type("NVIDIA A100-SXM4-80GB", "a100") and is_of_type("NVIDIA A100-SXM4-80GB", "A100-80G")
    assert not is_of_type("NVIDIA A100-SXM4-80GB", "A10")
    assert datasheet("NVIDIA A100-PCIE-40GB").memory_gib == 40
