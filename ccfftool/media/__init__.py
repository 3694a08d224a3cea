"""Files in and out: finding inputs, decoding photos and video, and encoding views and clips."""
