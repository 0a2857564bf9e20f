"""Preprocessing and its inverse, and augmentation."""
