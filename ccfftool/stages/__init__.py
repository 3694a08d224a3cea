"""The steps of a face's path: detect, generate, embed, upscale and track."""
