"""Settings for training each recipe a few steps, on the stored set."""

from pathlib import Path

from conftest import write_graph

from ccfftool.models.cards import BUILTIN
from ccfftool.training.engine import recipe

SET = Path(__file__).parent / "data/set-format-1"
# It has the real teacher's maps, by name and shape.
TEACHER = """t (float[n, 3, 128, 128] x) => (float[n, 256] y) {
    grey = ReduceMean<axes=[1]>(x)
    fine = AveragePool<kernel_shape=[4, 4], strides=[4, 4]>(grey)
    wide = Concat<axis=1>(fine, fine, fine, fine, fine, fine, fine, fine)
    t238 = Concat<axis=1>(wide, wide, wide, wide, wide, wide, wide, wide)
    halved = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(t238)
    t538 = Concat<axis=1>(halved, halved)
    t666 = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(t538)
    cells = AveragePool<kernel_shape=[8, 8], strides=[8, 8]>(grey)
    y = Flatten(cells)
}"""


def settings_for(method, folder):
    extra = {
        "embedder": {"teacher": write_graph(folder / "teacher.onnx", TEACHER)},
        "generator": {"teacher": BUILTIN / "embedder", "init": BUILTIN / "generator"},
        **{method: {"options": {"width": 16}} for method in ("ff-gan", "recogniser")},
        "ccff-gan": {"options": {"width": 4}},
    }
    return recipe.TrainSettings(
        method, SET, steps=4, batch=4, save_every=2, **extra.get(method, {})
    )
