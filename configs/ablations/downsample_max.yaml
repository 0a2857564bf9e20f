# Max-pooling before attention, in place of average pooling.
model_args:
  downsample: max
