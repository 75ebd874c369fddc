"""Generates, checks and runs one op on a real photograph, on the GPU if there is one."""

import numpy as np
from skimage import data

import kgen
from kgen.runtime.gpu import has_gpu
from kgen.runtime.libraries import load_cupy

op, photograph = kgen.ops.to_tensor, data.astronaut()

source = op.source(photograph)
print(f"The kernel for uint8{list(photograph.shape)}:\n\n{source[source.index('extern ') :]}")

print("Fuzzing it against NumPy ...")
print(kgen.check(op, examples=200))

tensor = op(load_cupy().asarray(photograph)).get() if has_gpu() else op(photograph)
np.testing.assert_array_equal(tensor, photograph.transpose(2, 0, 1) / np.float32(255), strict=True)
place = "on the GPU" if has_gpu() else "on the CPU"
print(f"\nThe photograph became float32{list(tensor.shape)} {place}, and equals NumPy bit for bit.")
