# Attention's share of the channels falls with depth.
model_args:
  ramp: falling
