# Trains a detection model. Override any key with a later YAML file, or with `--key value`.
# Rendered from medvit/settings/ and the templates in medvit/tasks/. In a checkout, edit those and `make bundles`.

# --- Data ---
task: detection  # segmentation, classification, regression, detection or pretraining. Each bundle sets its own; medvit train tells the first two from the data
dataset_dir: null  # A data set folder or its manifest; never written to
output_dir: null  # The run folder; give the same one again to resume
label_column: label  # The table's column to learn, or a list for several numbers or findings
image_files: auto  # For each channel, a name or pattern in a case's folder, or a DICOM modality or description
label_files: auto  # Names or patterns of a case's mask, or of a file for each structure; auto goes by the folders
structures: auto  # The names to use, or {name: [other spellings]}; auto is all, or a trained run's
missing_structures: auto  # Whether one without a mask is unlabelled or absent; auto asks, or follows a trained run
label_grid: strict  # For a mask on another grid than its image: resample follows its header, voxels ignores it
allow_unlike: false  # Take a scan that is of another kind than the model's, or whose channels are in different frames of reference
patient_column: auto  # The table's column of patients, or false; auto takes patient, subject and the like
patient_regex: auto  # Finds the patient in a case id, for splits and intervals. auto knows the usual ids, false makes every case another patient, and null takes only what the data set says
group_column: null  # A column or DICOM tag of sites, scanners or other groups, by which every score is divided
group_regex: null  # Finds the group in a case's id or path, in place of group_column
test_fraction: 0.0  # The share of patients to hold out, and to score once at the end
num_folds: 5  # The number of folds, unless the data set brings its own; groups leaves out each group
fold: 0  # The fold to validate on, by its number or its group, or all for none
allow_duplicates: false  # Only warn of identical images on both sides of a split
ignore_label: null  # The mask value of voxels that are unlabelled, and so are not scored
mask_values: auto  # Whether a mask's values are classes, or only number a scan's objects of one class; auto tells from unnamed masks, or asks
box_frame: null  # ras or lps: which way x and y point in a table of boxes that is read
single_object: auto  # Mask values whose parts together are one object; auto takes those that look like organs
min_object_voxels: auto  # A smaller part of a mask is stray; one number, or one for each class

# --- Plan ---
roi_size: auto  # The network's input in voxels; auto is the median scan with a context, and else up to 96 a side
spacing: auto  # The voxel size in mm. For patches auto is the median, or coarser if max_minutes is short; for whole scans, the finest that fits
normalization: auto  # body, uptake, quantile, ct, suv, fixed, zscore or none, or one for each channel
mirror_axes: auto  # The RAS axes that may be flipped; auto allows none that could make labels wrong
plan_file: null  # An edited plan.json, used in place of planning
crop: auto  # Keep only the box around the body; auto does where scans hold much air without labels
context: auto  # The transformer reads the whole scan coarsely, and convolutions add the detail. auto does for scans that exceed a patch, unless roi_size or another kind of model is set

# --- Model ---
model: auto  # A preset; auto is iformer_tiny, for patches an iFormer that fits the budget, and iformer_nano with window_size
model_args: {}  # Replaces arguments of the preset
pretrained: null  # Starting weights: a file, a Hugging Face name, or a parent run, whose model and plan auto then follows
freeze_backbone: false  # Train only the head or decoder
freeze_norms: auto  # Keep BatchNorm's statistics; auto does for under 300 steps from a parent that knows the task
layer_decay: 1.0  # Each block learns at this multiple of the next one's rate

# --- Budget ---
max_minutes: null  # Fits the whole schedule into this time, validation included
max_epochs: auto  # auto is 100, more for patches on a GPU, or no limit if max_minutes is set
iterations_per_epoch: auto  # Optimiser steps. auto is one pass over the cases, from 10 (for patches, 50) to 250
val_interval: auto  # Epochs between validations; auto is each tenth of the budget
patience: null  # Stop after this many validations without a better score

# --- Optimisation ---
seed: 0  # Decides the starting weights, samples and augmentation, but not the folds
batch_size: auto  # Per process and accumulation step. auto is 4 to 16 whole scans, or 2 patches (1 large one after patch_stages, more small ones on a GPU), as far as memory allows
patch_stages: auto  # Smaller patches until a share of the budget, as in [{size: 32, batch_size: 2, until: 0.5}]; [] for none. auto grows them if max_minutes is short, or with a context
accumulation_steps: 1  # Batches per optimiser step
optimizer_type: auto  # adamw or muon; auto is the preset's
learning_rate: auto  # The peak rate; auto is the preset's, or less from a parent that knows the task
weight_decay: auto  # auto is the preset's
warmup: auto  # The share of the budget over which the rate rises; auto is 0.05, or 0.2 from a parent
decay: cosine  # How the rate then falls to 0: cosine, or linear, which is segmentation's default
max_grad_norm: 1.0  # Gradients are clipped to this norm, unless it is null
ema_decay: 0.0  # Above 0, a moving average of the weights is validated and kept
final_weights: last  # best lets the validation cases pick, and so flatters their score
augmentation: standard  # none, light (pretraining's default), standard or strong. An amount adds bias fields, blur and heavy noise: 1 to standard, and 2 to about strong. any_contrast is for sequences and modalities never seen. auto, segmentation's default, is an amount that grows with how often each scan is shown
foreground_share: 0.75  # The share of patches that are placed on a structure

# --- Results ---
tta: true  # Average the final predictions over the plan's mirror_axes
overlap: 0.5  # The overlap of sliding windows

# --- Machine ---
device: auto  # cpu, cuda, cuda:1 or mps; auto is CUDA where present
precision: auto  # fp32, bf16 or fp16; auto is the fastest, but a CPU predicts in fp32
cache_dir: auto  # Where training and evaluation keep checks and prepared cases; auto is medvit/ in the user's cache folder
bundle_root: .  # MONAI requires it; training does not read it
compile: auto  # true uses torch.compile, and graphs CUDA graphs too. The start-up counts towards max_minutes, so auto compiles only where medvit doctor, or a trial before a long run on a GPU, found that it repays. replay uses CUDA graphs alone
activation_checkpointing: false  # Recompute each block in the backward pass, to save memory
num_workers: auto  # Loader processes; auto is none on a CPU, and enough to keep a GPU busy
cache_gb: 50  # Beyond so many GB, the least recently used cases leave cache_dir; null for no limit
cache_on_device: auto  # Keep the prepared cases on the GPU; auto does where they fit and num_workers is auto
checkpoint_minutes: 10  # Save at least this often

# --- Components. `initialize` checks the settings, fills in `request`, and points each auto at `experiment`. ---
initialize:
  - {_target_: medvit.components.initialize, bundle: detection, stage: train}
request: null
experiment: {_target_: medvit.components.prepare_experiment, request: "@request"}
plan: $@experiment.plan
in_channels: $@plan.in_channels
num_classes: $@plan.num_classes
strides: $@plan.strides
context_args: $@plan.context_args

# The run's inference.yaml takes over network_def, preprocessing and inferer.
network_def:
  _target_: medvit.components.create_model
  name: "@model"
  task: "@task"
  in_channels: "@in_channels"
  num_classes: "@num_classes"
  img_size: "@roi_size"
  halvings: "@strides"
  model_args: "@model_args"
  context: "@context_args"
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: medvit.components.LoadCase, plan: "@plan", label_grid: "@label_grid", allow_unlike: "@allow_unlike"}
    - {_target_: medvit.components.Normalize, plan: "@plan"}
    - {_target_: medvit.components.ResampleWithBoxes, plan: "@plan"}
inferer:
  _target_: medvit.components.MapInferer
  plan: "@plan"
  roi_size: "@roi_size"
  overlap: "@overlap"
  tta: "@tta"

network:
  _target_: medvit.components.prepare_network
  network: "@network_def"
  device: "@device"
  pretrained: "@pretrained"
  match: $@experiment.match
  freeze_backbone: "@freeze_backbone"
  activation_checkpointing: "@activation_checkpointing"
loss: {_target_: medvit.components.DetectionLoss, plan: "@plan"}
optimizer:
  _target_: medvit.components.create_optimizer
  network: "@network"
  kind: "@optimizer_type"
  learning_rate: "@learning_rate"
  weight_decay: "@weight_decay"
  layer_decay: "@layer_decay"
cache: {_target_: medvit.components.open_cache, experiment: "@experiment", preprocessing: "@preprocessing"}

train:
  # Applied to each sample in the loader, after the cache. Random transforms belong here.
  preprocessing: {_target_: Compose, transforms: []}
  dataset:
    # Its label is a list of boxes, so train::preprocessing may change intensities, and must not move voxels.
    _target_: medvit.components.BoxStream
    foreground: "@foreground_share"
    data: $@experiment.data.manifest.in_order(@experiment.split.train)
    cache: "@cache"
    plan: "@plan"
    seed: "@seed"
    transform: "@train::preprocessing"
  dataloader:
    _target_: medvit.components.StepLoader
    dataset: "@train::dataset"
    device: "@device"
    batch_size: "@batch_size"
    accumulation_steps: "@accumulation_steps"
    num_workers: "@num_workers"
    max_workers: $@experiment.max_workers
    on_device: "@cache_on_device"
    stages: "@patch_stages"
  augmentation:
    _target_: medvit.components.BoxAugment
    plan: "@plan"
    level: "@augmentation"
  inferer: {_target_: SimpleInferer}
  handlers:
    - _target_: medvit.components.ValidationTimer
      validator: "@validate::evaluator"
      interval: "@val_interval"
    - {_target_: medvit.components.ProgressDisplay, score_name: $@validate::scorer.name}
    - _target_: medvit.components.TensorBoardLog
      folder: $@experiment.folder.tensorboard
      validator: "@validate::evaluator"
      config: $@experiment.config
      settings: $@experiment.hyperparameters
  trainer:
    _target_: medvit.components.Trainer
    device: "@device"
    max_epochs: "@max_epochs"
    iterations_per_epoch: "@iterations_per_epoch"
    max_minutes: "@max_minutes"
    warmup: "@warmup"
    decay: "@decay"
    train_data_loader: "@train::dataloader"
    augmentation: "@train::augmentation"
    network: "@network"
    inferer: "@train::inferer"
    loss_function: "@loss"
    optimizer: "@optimizer"
    weights:
      _target_: medvit.components.WeightKeeper
      network: "@network"
      ema_decay: "@ema_decay"
      final: "@final_weights"
      patience: "@patience"
    precision: "@precision"
    accumulation_steps: "@accumulation_steps"
    max_grad_norm: "@max_grad_norm"
    compile: "@compile"
    may_replay: $@experiment.may_replay
    may_split: $@experiment.batch_is_planned
    freeze_norms: "@freeze_norms"
    seed: "@seed"
    train_handlers: "@train::handlers"

validate:
  dataset: {_target_: medvit.components.CachedVolumes, data: $@experiment.split.val, cache: "@cache", plan: "@plan"}
  # Quicker than the final inferer, and used for the curves.
  inferer:
    _target_: medvit.components.MapInferer
    plan: "@plan"
    roi_size: "@roi_size"
    overlap: 0.25
  scorer: {_target_: medvit.components.BoxScorer, plan: "@plan"}
  handlers: []
  evaluator:
    _target_: medvit.components.Validator
    device: "@device"
    dataset: "@validate::dataset"
    network: "@network"
    inferer: "@validate::inferer"
    scorer: "@validate::scorer"
    precision: "@precision"
    val_handlers: "@validate::handlers"

run:
  - {_target_: medvit.components.run_training, experiment: "@experiment", trainer: "@train::trainer", cache: "@cache"}
