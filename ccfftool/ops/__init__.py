"""Pixel kernels, the streams that they run on, and face geometry."""
