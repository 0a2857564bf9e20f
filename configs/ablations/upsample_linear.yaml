# Linear interpolation after attention, in place of nearest-neighbour upsampling.
model_args:
  upsample: linear
