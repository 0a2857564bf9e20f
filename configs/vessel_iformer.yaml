# VesselMNIST3D at 28³.
task: classification
model: iformer_tiny
max_minutes: 5
