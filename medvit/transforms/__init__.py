"""Preprocessing, resampling and augmentation."""
