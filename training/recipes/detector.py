"""The detector learns YuNet's faces, in their own photos and pasted over scenes.

With `--teacher`, YuNet also sees each patch. The detector learns its feature maps, and its scores
wherever the set's labels are silent.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccfftool.ops import geometry
from ccfftool.stages.detect import STRIDE

from .. import yunet
from ..data import batches
from ..data.augment import Rng, pick
from ..data.batches import Batch, Samples, stacked
from ..data.dataset import TrainingSet
from ..data.scene_samples import LARGEST, REFINE_SIDE, SceneSamples, hard_spot
from ..engine.recipe import Recipe, TrainSettings, Update
from ..networks.detector import Detector
from ..networks.layers import head
from ..recognisers import standardized

PRIOR = -4.0  # the untrained logit: most cells hold no face
HARD_POOL = 4096
# Each patch size has its own batch statistics, and inference has only their mean. From this step
# on the network trains with that mean too.
FIXED_NORMS_FROM = 5500
MAP_WEIGHT, LAST_MAP_WEIGHT = 1.0, 0.2
TAUGHT_THRESHOLDS = {"threshold": 0.7, "proposal_threshold": 0.3}  # a teacher raises all scores
DOUBT, CERTAINTY = 0.35, 0.9  # the teacher's scores that stand for 0 and for 1


class DetectorRecipe(Recipe):
    steps, batch = 32_000, 48  # the batch counts patches of 96 px
    outputs, replayable = ("grid",), False
    network: Detector
    hard: Tensor  # false alarms: photo, x, y, and the scale and angle of their refinement's crop
    mined: Tensor

    def __init__(self, data: TrainingSet, settings: TrainSettings) -> None:
        super().__init__(data, settings)
        self.rates = {"network": 2e-3 if settings.init else 4e-3}
        self.card = {"role": "detector", "output": {"layout": "dense"}}
        self.fixed_norms_from = 0 if settings.init else FIXED_NORMS_FROM
        self.network = network = Detector()
        network.head.state_dict()["bias"][0] = PRIOR
        self.register_buffer("hard", torch.zeros(HARD_POOL, 5, dtype=torch.float64))
        self.register_buffer("mined", torch.tensor(0))
        self.scenes = SceneSamples(data)
        self.teacher = settings.teacher and yunet.YuNet(settings.teacher)
        if self.teacher:
            self.card["output"] |= TAUGHT_THRESHOLDS
            self.rates["adapters"] = self.rates["network"]
            self.adapters = nn.ModuleList(head(w, yunet.CHANNELS, 1) for w in (48, 96, 48, 96))

    def samples(self, rng: Rng, rows: int) -> Samples:
        side = pick(rng, (32, 64, 96, 96, 96, 128, 128, 160))
        count = max(2, rows * 96**2 // max(side, 56) ** 2 * (4 if side == REFINE_SIDE else 5) // 6)
        return stacked(self.scenes.row(rng, side) for _ in range(count))

    def updates(self, batch: Batch, step: int) -> Iterator[Update]:
        self.network.train(step < self.fixed_norms_from)
        side = batch[0].shape[1]
        hard = self._hard_samples(max(1, len(batch[0]) // (2 if side == REFINE_SIDE else 5)), side)
        patches, target, spots = (
            torch.cat([new, torch.from_numpy(old).to(new.device)])
            for new, old in zip(batch, hard, strict=True)
        )
        self.inputs, count = batches.relit(batches.pictures(patches), 0.5), len(patches)
        fine, coarse, merged, grid = self.network.features(self.inputs)
        grid = grid.float().permute(0, 2, 3, 1)

        label, weight, losses = target[..., 0], target[..., 15], {}
        if self.teacher:
            lesson = self.teacher(patches)
            label = torch.where(
                (label == 1) | (target[..., 16] == 1), label, _taught(label, lesson)
            )
            pairs = zip(self.adapters, (fine, coarse, merged, coarse), lesson.maps, strict=True)
            errors = [
                F.mse_loss(a(ours).float(), standardized(theirs)) for a, ours, theirs in pairs
            ]
            fade = max(LAST_MAP_WEIGHT, MAP_WEIGHT * (1 - step / self.steps))
            losses["maps"] = fade * torch.stack(errors).sum()
        logit, wanted = grid[..., 0], label.clamp(min=0)
        miss = logit.sigmoid() - wanted
        focal = F.binary_cross_entropy_with_logits(logit, wanted, reduction="none") * miss**2
        error = (grid[..., 1:] - target[..., 1:15]).abs() * weight[..., None]
        self._mine(*(x.detach().cpu().numpy() for x in (miss * (label >= 0), grid, spots)))
        yield tuple(self.rates), losses | {
            "score": (focal * (label >= 0) * torch.where(weight > 0, 4 * weight, 1)).sum() / count,
            "box": error[..., :4].sum() / count,
            "landmarks": error[..., 4:].sum() * 2 / count,
        }  # fmt: skip

    def sheet(self) -> np.ndarray:
        return batches.sheet(self.inputs[:96], across=8)

    def _mine(self, alarms: np.ndarray, grid: np.ndarray, spots: np.ndarray) -> None:
        """Keep each patch's worst false alarm, framed as the refinement would frame it."""
        fooled = np.flatnonzero((alarms.max((1, 2)) > 0.3) & (spots[:, 0] >= 0))
        rows, columns = np.divmod(alarms.reshape(len(alarms), -1)[fooled].argmax(1), len(alarms[0]))
        cells, affines = (
            grid[fooled, rows, columns],
            spots[fooled, 1:].reshape(-1, 2, 3).astype(float),
        )
        sizes = 4 * STRIDE * np.exp(cells[:, 3:5].max(1).clip(-1.2, 1.2))
        centres = (np.column_stack([columns, rows]) + 0.5) * STRIDE + cells[:, 1:3] * sizes[:, None]
        points = geometry.apply(affines, centres[:, None])[:, 0]
        angles = geometry.tilt(geometry.apply(affines, cells[:, 5:].reshape(-1, 5, 2)))
        scales = geometry.scale_of(affines) * sizes / (REFINE_SIDE / 2)
        found = np.column_stack([spots[fooled, 0], points, scales, angles])
        self.hard[(int(self.mined) + np.arange(len(found))) % HARD_POOL] = self.hard.new_tensor(
            found
        )
        self.mined += len(found)

    def _hard_samples(self, count: int, side: int) -> Samples:
        """These depend on the training so far, so they cannot be made ahead."""
        rng = np.random.default_rng(int(torch.randint(2**31, ())))
        if not (held := min(int(self.mined), HARD_POOL)):
            return stacked(self.scenes.row(rng, side) for _ in range(count))
        spots = [
            hard_spot(rng, side, int(number), np.array([x, y]), scale, angle)
            for number, x, y, scale, angle in self.hard[rng.integers(held, size=count)].tolist()
        ]
        return stacked(self.scenes.row(rng, side, spot) for spot in spots)


def _taught(label: Tensor, lesson: yunet.Lesson) -> Tensor:
    """Each cell's score by the teacher, or -1 where it lies beside a face."""
    axis = (torch.arange(label.shape[1], device=label.device) + 0.5) * STRIDE
    cells = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)
    distance = (cells[:, :, None] - lesson.centres[:, None, None]).abs().amax(-1)
    sizes = lesson.sizes[:, None, None]
    scores = ((lesson.scores - DOUBT) / (CERTAINTY - DOUBT)).clamp(0, 1)[:, None, None]
    scores = scores * (sizes <= 1.5 * LARGEST)
    on = (scores * (distance <= (0.17 * sizes).clamp(min=0.6 * STRIDE))).amax(-1)
    beside = (scores * (distance < (0.4 * sizes).clamp(min=STRIDE))).amax(-1)
    return torch.where((label < 0) | (beside > on + 0.2), -1, on)
