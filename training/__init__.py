"""Data preparation, networks, losses and the trainer. Needs the `train` extra."""
