"""The CPU back end's short cut for faces that shut a generator's gate."""

import numpy as np
import pytest
from conftest import write_graph
from hypothesis import given
from hypothesis import strategies as st

from ccfftool.backends.cpu import CpuBackend

GRAPH = """g (float[n, 3, 4, 4] x) => (float[n, 3, 4, 4] y, float[n, 1, %s] gate) {
    early = Neg(x)
    mean = ReduceMean<axes=%s>(early)
    gate = Relu(mean)
    dear = %s(x)
    change = Mul(dear, gate)
    y = Add(early, change)
}"""


def compiled(folder, shape, axes, operator):
    graph = write_graph(folder / "g.onnx", GRAPH % (shape, axes, operator))
    return CpuBackend(exact=True).compile(graph)


@pytest.fixture(scope="module", params=[("1, 1", (1, 2, 3)), ("4, 4", (1,))])
def network(request, tmp_path_factory):
    """The second has a gate for each pixel, which is no short cut."""
    shape, axes = request.param
    return compiled(tmp_path_factory.mktemp("gate"), shape, list(axes), "Exp"), axes


@given(st.integers(1, 13), st.integers(0, 999))
def test_any_mix_of_open_and_shut_gives_the_graphs_own_result(network, count, seed):
    run, axes = network
    x = np.random.default_rng(seed).normal(size=(count, 3, 4, 4)).astype("f")
    gate, got = np.maximum(-x.mean(axes, keepdims=True), 0), run(x)
    np.testing.assert_allclose(got["gate"], gate, atol=1e-5)
    np.testing.assert_allclose(got["y"], np.exp(x) * gate - x, atol=1e-4)


def test_a_shut_gate_skips_the_work(tmp_path):
    x = np.ones((1, 3, 4, 4), "f")
    x[0, 0, 0, 0] = -1  # its root is NaN, and stays so when multiplied by 0
    np.testing.assert_array_equal(compiled(tmp_path, "1, 1", [1, 2, 3], "Sqrt")(x)["y"], -x)
