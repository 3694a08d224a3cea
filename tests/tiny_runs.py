"""Settings for training each recipe a few steps, on the stored set."""

from pathlib import Path

from conftest import write_graph

from ccfftool.models import BUILTIN
from ccfftool.training import recipe

SET = Path(__file__).parent / "data/set-format-1"
TEACHER = """t (float[n, 3, 128, 128] x) => (float[n, 256] y) {
    grey = ReduceMean<axes=[1]>(x)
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
    return recipe.Settings(method, SET, steps=4, batch=4, save_every=2, **extra.get(method, {}))
