# A strided depthwise convolution before attention, in place of average pooling.
model_args:
  downsample: conv
