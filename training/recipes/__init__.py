"""One recipe for each built-in model: its samples, losses and card."""

from ..trainer import Recipe
from .detector import DetectorRecipe
from .embedder import EmbedderRecipe
from .flow import FlowRecipe
from .generator import GeneratorRecipe

RECIPES: dict[str, type[Recipe]] = {
    "detector": DetectorRecipe,
    "embedder": EmbedderRecipe,
    "flow": FlowRecipe,
    "generator": GeneratorRecipe,
}
