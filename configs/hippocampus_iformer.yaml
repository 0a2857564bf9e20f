# Decathlon Task04_Hippocampus with the tiny iFormer.
task: segmentation
model: iformer_tiny
max_minutes: 15
