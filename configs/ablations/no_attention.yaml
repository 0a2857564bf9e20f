# iFormer with the two high-frequency paths alone.
model_args:
  paths: [conv, maxpool]
