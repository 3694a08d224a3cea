"""`evaluate`: the papers' protocols, with and without frontalization. See docs/evaluation.md."""
