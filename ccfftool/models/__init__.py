"""Model folders and their cards, downloads, and rewrites of ONNX graphs."""
