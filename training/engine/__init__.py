"""The training loop, which every recipe shares."""
