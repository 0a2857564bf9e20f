# VesselMNIST3D at 28³. Vessel segments have no natural orientation, so their axes may be swapped.
task: classification
model: iformer_tiny
max_minutes: 4
learning_rate: 2.0e-3
train::augmentation::transpose: true
