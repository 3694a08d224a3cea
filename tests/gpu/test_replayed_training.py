"""Training on a GPU, where a step is replayed as a CUDA graph."""

from dataclasses import replace

import pytest
from conftest import ROOT

import ccfftool

torch = pytest.importorskip("torch", reason="needs the train extra")
ccfftool.__path__.append(str(ROOT))  # .ci/gpu installs nothing, so training/ is not in place

from safetensors.torch import load_file
from tiny_runs import settings_for

from ccfftool.training.engine import checkpoint, train_step, trainer
from ccfftool.training.recipes import RECIPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("method", RECIPES)
def test_weights_go_on_moving_after_the_first_steps(method, tmp_path, monkeypatch):
    states, save = [], checkpoint.save
    monkeypatch.setattr(trainer, "finish", lambda *_: None)
    monkeypatch.setattr(train_step, "WARM_STEPS", 3)
    monkeypatch.setattr(
        checkpoint, "save", lambda path, *rest: (save(path, *rest), states.append(load_file(path)))
    )
    settings = replace(
        settings_for(method, tmp_path), steps=8, save_every=4, device="cuda", workers=0
    )
    trainer.train(RECIPES[method], settings, tmp_path / "run")
    *_, middle, last = states
    weights = [key for key in last if key.startswith("state/") and key.endswith(".weight")]
    assert sum(not torch.equal(middle[key], last[key]) for key in weights) > 5
