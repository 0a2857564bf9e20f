# iFormer with the low-frequency path alone.
model_args:
  paths: [attention]
