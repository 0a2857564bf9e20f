# A transposed depthwise convolution after attention, in place of nearest-neighbour upsampling.
model_args:
  upsample: deconv
