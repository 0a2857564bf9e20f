"""Measurements of medvit against its peers."""
