"""The TPU's kernels on each device of a mesh."""

import mla_jax as mla
from tests.mesh import test_mesh, test_split_context, test_v4
from tests.mesh.cases import parallel
from tests.support import BF16, INTERPRETED, SLOW, SMALL_V3, small_weights


def test_a_dense_layer():
    weights = small_weights(test_mesh.CONFIG)
    got = test_mesh.two_steps(parallel(2, 2), weights, 2, **INTERPRETED)
    test_mesh.assert_matches_one_device(got, weights)


@SLOW
def test_a_context_that_is_split():
    test_split_context.assert_matches_one_device(SMALL_V3, BF16, BF16, INTERPRETED)


@SLOW
def test_a_v4_layer():
    got = test_v4.two_steps(parallel(1, 2), 128, **INTERPRETED)
    test_v4.assert_same(got, test_v4.two_steps(mla, 128))
