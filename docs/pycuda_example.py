"""Brightens a photo with a pycuda kernel, and frontalizes it without leaving the GPU."""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401 (ccfftool works on the primary context too)
from PIL import Image
from pycuda import gpuarray
from pycuda.elementwise import ElementwiseKernel

from ccfftool import Frontalizer

brighten = ElementwiseKernel("unsigned char *pixels", "pixels[i] = min(255, pixels[i] + 20)")
photo = gpuarray.to_gpu(np.array(Image.open(sys.argv[1]).convert("RGB")))
brighten(photo)
for face in Frontalizer().faces(photo):
    print(f"face {face.face}: yaw {face.yaw:.0f}")
