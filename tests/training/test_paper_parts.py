"""The papers' losses against values worked out by hand, and their networks' shapes."""

import math

import pytest

torch = pytest.importorskip("torch", reason="needs the train extra")

from torch import nn, tensor

from ccfftool.training.networks import backbones
from ccfftool.training.papers import ccff_losses, ccff_networks, ff_losses, ff_networks

# Two pictures of one channel and 2 x 2 pixels.
A = tensor([[[[1.0, 0], [0, 0]]], [[[0, 3], [4, 0]]]])
B = tensor([[[[0.0, 0], [0, 0]]], [[[0, 0], [0, 0]]]])
LOGITS = tensor([[0, math.log(3)], [0, 0]])  # real with a chance of 3/4, and of 1/2


@pytest.mark.parametrize(
    ("loss", "arguments", "value"),
    [
        (ccff_losses.pair, (A, B), 100 * 8 / 8),
        (ccff_losses.cycle, (A + 2, B + 2), (1 / 4 + 5 / 4) / 2),
        (ccff_losses.discriminator, (tensor([1.0, 0.5]), tensor([0.2, 0.4])), 0.125 + 0.1),
        (ccff_losses.adversarial, (tensor([0.2, 0.4]),), (0.64 + 0.36) / 2),
        (ccff_losses.identity, (A, B), (1 + 5) / 2),
        (
            ff_losses.coefficients,
            (tensor([[1.0, 2], [0, 0]]), tensor([[0.0, 0], [0, 1]]), tensor([0.5, 2])),
            (8.5 + 2) / 2,
        ),
        (ff_losses.reconstruction, (A, B), 100),
        (ff_losses.variation, (A,), (1 + 0 + 4 + 3) / 4 + (1 + 0 + 3 + 4) / 4),
        (ff_losses.gan, (LOGITS, True), -math.log(3 / 4 * 1 / 2) / 2),
        (ff_losses.gan, (LOGITS, False), -math.log(1 / 4 * 1 / 2) / 2),
        (
            ff_losses.identity,
            (LOGITS, tensor([0, -1]), A.flatten(1), B.flatten(1)),
            (math.log(4) + 25) / 2,
        ),
        # The mask keeps the left column, and its mirror image the right.
        (ff_losses.symmetry, (A, B, tensor([[[[1.0, 0], [1, 0]]]])), ((1 + 0) + (4 + 3)) / 2 / 2),
    ],
)
def test_a_loss(loss, arguments, value):
    assert loss(*arguments).item() == pytest.approx(value)


def test_the_weights_are_the_papers():
    assert ccff_losses.WEIGHTS == {"pair": 1, "cc": 5, "adv": 0.05, "ip": 0.01}


def test_pose_codes():
    yaws = tensor([-90.0, 0, 20, 120])
    assert ccff_networks.pose_code(yaws).tolist() == torch.eye(13)[[0, 6, 7, 12]].tolist()
    assert ccff_networks.pose_code(yaws, True)[2, 7:9].tolist() == pytest.approx([2 / 3, 1 / 3])
    assert ccff_networks.pose_code(yaws, True).sum(1).tolist() == pytest.approx([1] * 4)


def shapes(make, inputs, *names):
    """The shape that each named part gives, then the network's own. No arithmetic is done."""
    seen = []
    with torch.device("meta"):
        network = make().eval()
        for name in names:
            network.get_submodule(name).register_forward_hook(
                lambda _, __, out: seen.append(tuple(out.shape[1:]))
            )
        output = network(*(torch.zeros(2, *shape) for shape in inputs))
    return network, [*seen, tuple(output.shape[1:])]


def count(network, kind):
    return sum(isinstance(module, kind) for module in network.modules())


def test_ccff_generator():
    names = (
        "first",
        *(f"encoder.{n}" for n in range(4)),
        "middle",
        "code",
        *(f"decoder.{n}" for n in range(4)),
    )
    network, got = shapes(ccff_networks.Generator, [(3, 96, 96), (13,)], *names)
    down = [(64, 96, 96), (64, 48, 48), (128, 24, 24), (256, 12, 12), (512, 6, 6)]
    assert got == [*down, (512, 6, 6), (512,), *down[3::-1], (3, 96, 96)]
    assert network.spread[0].in_features == 512 + 13 and isinstance(network.last[1], nn.Tanh)
    convolutions = count(network, nn.Conv2d | nn.ConvTranspose2d)
    assert convolutions == 1 + 4 * 3 + 3 * 2 + 4 * 3 + 1
    assert count(network, nn.InstanceNorm2d) == count(network, nn.ReLU) == convolutions - 1


def test_ccff_discriminator():
    names = *(f"encoder.{n}" for n in range(4)), "middle", "code", "score.0"
    network, got = shapes(ccff_networks.Discriminator, [(3, 96, 96), (13,)], *names)
    assert got == [
        (64, 48, 48),
        (128, 24, 24),
        (256, 12, 12),
        (512, 6, 6),
        (512, 6, 6),
        (512,),
        (128,),
        (),
    ]
    assert count(network, nn.Conv2d) == count(network, nn.InstanceNorm2d) == 4 + 2 * 2
    assert [m.negative_slope for m in network.modules() if isinstance(m, nn.LeakyReLU)] == [
        0.2
    ] * 10


def test_instance_norm_is_the_same_in_training():
    network, picture = ccff_networks.Generator(4).first, torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(network.train()(picture), network.eval()(picture))


def test_ff_gan_networks():
    names = "from_picture", "from_coefficients", "middle"
    network, got = shapes(ff_networks.Generator, [(3, 100, 100), (276,)], *names)
    assert got == [(64, 50, 50), (64, 50, 50), (512, 12, 12), (3, 100, 100)]
    assert count(network.from_coefficients, nn.ConvTranspose2d) == 3
    assert shapes(ff_networks.Regressor, [(3, 100, 100)], "geometry", "texture")[1] == [
        (8 + 199 + 29,),
        (40,),
        (276,),
    ]
    network, got = shapes(ff_networks.Discriminator, [(3, 100, 100)])
    assert (count(network, nn.Conv2d), count(network, nn.Linear), got) == (5, 1, [(2,)])


@pytest.mark.parametrize(
    ("name", "convolutions", "phi34", "embedding"),
    [
        ("resnet50", 49 + 4, (512, 12, 12), 2048),
        ("lightcnn", 29, (96, 24, 24), 256),
        ("casia", 10, (96, 13, 13), 320),
    ],
)
def test_recognisers(name, convolutions, phi34, embedding):
    kind = backbones.NETWORKS[name]
    network, got = shapes(lambda: kind(kind.paper_width), [(3, *kind.crop.size)], "stages.2")
    assert (count(network, nn.Conv2d), got) == (convolutions, [phi34, (embedding,)])


def test_casia_nets_filters_and_volumetric_pooling():
    network = backbones.CasiaNet(32)
    filters = [m.out_channels for m in network.modules() if isinstance(m, nn.Conv2d)]
    assert filters == [32, 64, 64, 128, 96, 192, 128, 256, 160, 320]
    x = torch.randn(1, 6, 4, 4)
    assert torch.equal(network.stages[0][2](x), nn.functional.max_pool3d(x[:, None], 2)[:, 0])
