# iFormer without the depthwise convolution path.
model_args:
  paths: [maxpool, attention]
