"""Features for KID, from DINOv2. The model is downloaded from Hugging Face on first use."""

import os
from collections.abc import Sequence

import numpy as np

from ..errors import CcffError

MODEL = "facebook/dinov2-small"
_MEAN, _STD = np.array([0.485, 0.456, 0.406], "f"), np.array([0.229, 0.224, 0.225], "f")


class Features:
    def __init__(self) -> None:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        from transformers import Dinov2Model
        from transformers.utils import logging

        logging.disable_progress_bar()
        try:
            self._model = Dinov2Model.from_pretrained(MODEL, use_safetensors=True)
        except OSError as error:
            raise CcffError(f"cannot get {MODEL}, which --no-kid does without: {error}") from error

    def __call__(self, views: Sequence[np.ndarray]) -> np.ndarray:
        """The class token of the middle 126 pixels, which are nine patches across."""
        import torch

        batch = torch.from_numpy((np.stack(views)[:, 1:-1, 1:-1] / np.float32(255) - _MEAN) / _STD)
        with torch.no_grad():
            return torch.cat(
                [self._model(part.permute(0, 3, 1, 2)).pooler_output for part in batch.split(32)]
            ).numpy()
