# VesselMNIST3D at 28³.
task: classification
model: vit_tiny
max_minutes: 5
