# Decathlon Task04_Hippocampus with the tiny ViT.
task: segmentation
model: vit_tiny
max_minutes: 15
