# Attention takes the same share of the channels in every block.
model_args:
  ramp: flat
