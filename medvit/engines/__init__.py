"""Training, validation and prediction on MONAI engines."""
