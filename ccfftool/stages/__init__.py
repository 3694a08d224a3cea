"""The steps of a face's path: detect, steady, generate, embed, frame and track."""
