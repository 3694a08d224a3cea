"""One recipe for each training method: its samples, losses and card."""

from ..engine.recipe import Recipe
from .ccff_gan import CcffGanRecipe
from .detector import DetectorRecipe
from .embedder import EmbedderRecipe
from .ff_gan import FfGanRecipe
from .flow import FlowRecipe
from .generator import GeneratorRecipe
from .recogniser import RecogniserRecipe

RECIPES: dict[str, type[Recipe]] = {
    "ccff-gan": CcffGanRecipe,
    "ff-gan": FfGanRecipe,
    "recogniser": RecogniserRecipe,
    "detector": DetectorRecipe,
    "embedder": EmbedderRecipe,
    "flow": FlowRecipe,
    "generator": GeneratorRecipe,
}
