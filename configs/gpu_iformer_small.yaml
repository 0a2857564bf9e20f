# Full-size segmentation on a GPU: 96³ patches, 75,000 steps.
task: segmentation
model: iformer_small
model_args: {layer_scale: 0.1, drop_path: 0.1}
roi_size: 96
batch_size: 2
max_epochs: 300
iterations_per_epoch: 250
augmentation: strong
