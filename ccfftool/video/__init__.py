"""Video: frames in, and tracks and clips out."""
