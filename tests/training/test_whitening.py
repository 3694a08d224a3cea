import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the train extra")

from ccfftool.training.data import batches
from ccfftool.training.export import whitening
from ccfftool.training.networks.embedder import Embedder


def test_an_axis_that_varies_within_people_counts_for_less():
    # A person's photos differ along the first axis alone: variances of 2 and 0 times their mean.
    vectors = torch.tensor([[0.0, 5], [2, 5], [4, 1], [6, 1]])
    centre, matrix = whitening.fit(vectors, list("aabb"), torch.ones(4))
    np.testing.assert_allclose(centre, [3, 3])
    np.testing.assert_allclose(matrix, [[2.5**-0.5, 0], [0, 0.5**-0.5]], atol=1e-6)


@torch.no_grad()
def test_it_is_folded_into_a_copy_of_the_network():
    torch.manual_seed(0)
    crops = (
        np.random.default_rng(0).integers(0, 256, (270, 4, 4, 3), "B").repeat(32, 1).repeat(32, 2)
    )
    people, given = list("abc") * 90, batches.pictures(torch.from_numpy(crops))
    network = Embedder()
    network(given[:32])  # so that its norms hold something
    before = network.eval()(given)[0]
    centre, matrix = whitening.fit(before, people, torch.ones(270))
    wanted = (before - centre) @ matrix
    folded = whitening.whitened(network, crops, people, torch.ones(270))(given)[0]
    assert (folded - wanted).norm() < 1e-3 * wanted.norm()
    unfitted = whitening.whitened(network, crops[:9], people[:9], torch.ones(9))
    for same in (network, unfitted):
        np.testing.assert_allclose(same(given[:4])[0], before[:4], atol=1e-5)
