"""Trained networks that serve in a loss: recognisers, the identity teacher and a ResNet-18."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, ClassVar

import onnx
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.errors import CcffError
from ccfftool.models import cards, graphs
from ccfftool.models.torch_graph import TorchGraph
from ccfftool.ops.geometry import VIEW, Template

from .export.model_folder import load_weights
from .networks.backbones import NETWORKS, resnet_blocks
from .networks.embedder import TEACHER_CROP, Embedder, SmallEmbedder, Staged
from .networks.layers import Reframe

if TYPE_CHECKING:
    from ccfftool.backends.cpu import CpuNetwork


def embedder_of(folder: str | Path) -> Staged:
    """The kind of network in a folder that the embedder's recipe wrote, without its weights."""
    small = cards.find("embedder", folder).convention.template == SmallEmbedder.crop
    return SmallEmbedder() if small else Embedder()


class Recogniser(nn.Module):
    """A trained recogniser's features of crops that are framed by `given`. It starts frozen."""

    def __init__(self, name: str | Path, given: Template, small: bool = False) -> None:
        """With `small`, a checkpoint is about to fill it with a SmallEmbedder."""
        super().__init__()
        model = cards.find("embedder", name)
        card = model.graph.with_name(cards.CARD)
        if model.graph.name != cards.GRAPH or not card.is_file():
            raise CcffError(f"{name} cannot serve in a loss: give builtin or a training run")
        about = json.loads(card.read_bytes()).get("network")
        self.network: Staged
        if small:
            self.network, crop = SmallEmbedder(), SmallEmbedder.crop
        else:
            self.network = NETWORKS[about["name"]](about["width"]) if about else embedder_of(name)
            load_weights(self.network, model.graph.parent)
            crop = model.convention.template
        self.reframe = Reframe(given, crop)
        self.eval().requires_grad_(False)

    def forward(self, crops: Tensor) -> list[Tensor]:
        return self.network.features(self.reframe(crops))


class Classifier(nn.Module):
    """Logits over people: the scaled cosine to each one's vector."""

    SCALE = 30

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.vectors = nn.Parameter(vectors)

    def forward(self, embeddings: Tensor) -> Tensor:
        return (F.normalize(embeddings.float()) @ F.normalize(self.vectors).T).float() * self.SCALE


class Teacher(nn.Module):
    """reid-retail-0095's embeddings of views."""

    def __init__(self, graph: Path) -> None:
        super().__init__()
        self.graph = TorchGraph(graphs.folded(graphs.read(graph)))
        self.reframe = Reframe(VIEW, TEACHER_CROP)

    def forward(self, views: Tensor, jitter: float = 0) -> Tensor:
        # On a CPU, its depthwise layers take nearly twice as long in bfloat16.
        with torch.autocast("cpu", enabled=False):
            return self.graph((self.reframe(views, jitter) + 1) * 127.5)[0].float()


def with_outputs(graph: Path, names: Iterable[str], expected: str) -> onnx.ModelProto:
    """The graph, with these inner tensors as its first outputs."""
    model = graphs.read(graph)
    if lacking := {*names} - {name for node in model.graph.node for name in node.output}:
        raise CcffError(f"{graph} is not {expected}: it lacks {', '.join(sorted(lacking))}")
    for place, name in enumerate(names):
        described = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        model.graph.output.insert(place, described)
    return model


class OnCpu:
    """Runs a teacher on OpenVINO, whose depthwise convolutions are several times torch's speed."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    @cached_property
    def _network(self) -> "CpuNetwork":
        from ccfftool.backends.cpu import CpuBackend  # the GPU checks train without OpenVINO

        with TemporaryDirectory() as scratch:
            onnx.save(self._model, path := Path(scratch, cards.GRAPH))
            return CpuBackend().compile(path)

    def __call__(self, batch: Tensor) -> dict[str, Tensor]:
        outputs = self._network(batch.contiguous().cpu().numpy()).values()
        names = (output.name for output in self._model.graph.output)
        return {
            n: torch.from_numpy(x).to(batch.device) for n, x in zip(names, outputs, strict=True)
        }


class TeacherFeatures(nn.Module):
    """reid-retail-0095's last map at strides 4, 8 and 16, then its embedding, of its own crop."""

    MAPS: ClassVar[dict[str, int]] = {"t238": 64, "t538": 128, "t666": 128}  # name: channels

    def __init__(self, graph: Path) -> None:
        super().__init__()
        model = with_outputs(graph, self.MAPS, "reid-retail-0095")
        self.graph, self._on_cpu = TorchGraph(model), OnCpu(model)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """`pixels` is uint8 (N, 128, 128, 3)."""
        rgb = pixels.permute(0, 3, 1, 2).float()
        if not rgb.is_cuda:
            return list(self._on_cpu(rgb).values())
        with torch.autocast("cuda", torch.float16):
            return self.graph(rgb)


def standardized(features: Tensor) -> Tensor:
    """A teacher's map, with each channel at zero mean and unit variance over the batch."""
    features = features.float().contiguous(memory_format=torch.channels_last)
    return F.batch_norm(features, None, None, training=True)


class Perception(nn.Module):
    """An ImageNet ResNet-18's first three layers, with each pixel's features at unit length."""

    WIDTHS = (64, 128, 256)
    mean: Tensor
    gain: Tensor

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(resnet_blocks((2, 2, 2), 64, bottleneck=False))
        names = {"0.0": "conv1", "0.1": "bn1", "1": "layer1", "2": "layer2", "3": "layer3"}
        try:
            stored = load_file(weights)
            for ours, theirs in names.items():
                part = self.blocks.get_submodule(ours)
                part.load_state_dict({key: stored[f"{theirs}.{key}"] for key in part.state_dict()})
        except (SafetensorError, OSError, KeyError, RuntimeError) as error:
            raise CcffError(f"{weights} is not timm's resnet18 as safetensors: {error}") from error
        self.register_buffer("mean", torch.tensor([-0.03, -0.088, -0.188]).view(3, 1, 1), False)
        self.register_buffer("gain", 0.5 / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), False)
        self.eval().requires_grad_(False)

    def forward(self, views: Tensor) -> list[Tensor]:
        x = self.blocks[0](
            ((views - self.mean) * self.gain).contiguous(memory_format=torch.channels_last)
        )
        features = []
        for block in self.blocks[1:]:
            x = block(x)
            features.append(
                x * (x.float().square().sum(1, keepdim=True) + 1e-2).rsqrt().to(x.dtype)
            )
        return features
