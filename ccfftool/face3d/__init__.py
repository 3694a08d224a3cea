"""The 3D head: its mesh, its morphable model and its renderer."""
