# Decathlon Task04_Hippocampus with the tiny iFormer.
task: segmentation
model: iformer_tiny
max_minutes: 15
# The plan would not mirror, as the crops all face one way. It is safe, since neither label means a side.
mirror_axes: [0]
# In 15 minutes the network sees each case dozens of times, and overfits at the defaults.
weight_decay: 0.4
train::augmentation::changes: {warp: 0.8, intensity: 0.4}
