# iFormer without the max-pooling path.
model_args:
  paths: [conv, attention]
