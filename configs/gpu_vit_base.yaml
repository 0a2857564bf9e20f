# Full-size segmentation on a GPU: 96³ patches, 75,000 steps. The stem and rotary positions help a ViT from scratch.
task: segmentation
model: vit_base
model_args: {embedding: stem, patch_size: 8, position: both, layer_scale: 0.1, drop_path: 0.2}
roi_size: 96
batch_size: 2
max_epochs: 300
iterations_per_epoch: 250
augmentation: strong
