# The defaults of runs in format 1, which tell a run's choices from its defaults. Never edit this file.
task: segmentation
dataset_dir: null
output_dir: null
cache_dir: auto
fold: 0
num_folds: 5
patient_regex: null
allow_duplicates: false
label_grid: strict
ignore_label: null
regions: {}
roi_size: auto
spacing: auto
normalization: auto
mirror_axes: auto
plan_file: null
model: iformer_tiny
model_args: {}
pretrained: null
freeze_backbone: false
layer_decay: 1.0
max_epochs: auto
iterations_per_epoch: auto
max_minutes: null
patience: null
seed: 0
batch_size: auto
accumulation_steps: 1
optimizer_type: auto
learning_rate: auto
weight_decay: auto
warmup: 0.05
max_grad_norm: 1.0
ema_decay: 0.0
final_weights: last
augmentation: standard
foreground_share: 0.5
val_interval: auto
tta: true
overlap: 0.5
largest_component: auto
surface_tolerance_mm: 1.0
device: auto
precision: auto
compile: false
activation_checkpointing: false
num_workers: auto
checkpoint_minutes: 10
bundle_root: .
initialize:
- {_target_: medvit.bundle.configure.configure, bundle: segmentation, stage: train}
request: null
experiment: {_target_: medvit.bundle.experiment.Experiment, request: '@request'}
plan: $@experiment.plan
in_channels: $@plan.in_channels
num_classes: $@plan.num_classes
strides: $@plan.strides
network_def: {_target_: medvit.networks.create_model, name: '@model', task: '@task', in_channels: '@in_channels', num_classes: '@num_classes',
  img_size: '@roi_size', halvings: '@strides', model_args: '@model_args'}
preprocessing:
  _target_: Compose
  transforms:
  - {_target_: medvit.transforms.preprocess.LoadCase, plan: '@plan', label_grid: '@label_grid'}
  - {_target_: medvit.transforms.preprocess.Normalize, plan: '@plan'}
  - {_target_: medvit.transforms.preprocess.Resample, plan: '@plan'}
inferer: {_target_: medvit.engines.inferers.WindowInferer, plan: '@plan', roi_size: '@roi_size', overlap: '@overlap', tta: '@tta'}
network: {_target_: medvit.engines.weights.prepare_network, network: '@network_def', device: '@device', pretrained: '@pretrained',
  freeze_backbone: '@freeze_backbone', activation_checkpointing: '@activation_checkpointing'}
loss: {_target_: medvit.engines.losses.SegmentationLoss, plan: '@plan'}
optimizer: {_target_: medvit.engines.optimizers.create_optimizer, network: '@network', kind: '@optimizer_type', learning_rate: '@learning_rate',
  weight_decay: '@weight_decay', layer_decay: '@layer_decay'}
cache: $@experiment.open_cache(@preprocessing)
train:
  preprocessing:
    _target_: Compose
    transforms: []
  dataset: {_target_: medvit.data.sampling.PatchStream, data: $@experiment.split.train, cache: '@cache', plan: '@plan', seed: '@seed',
    foreground: '@foreground_share', transform: '@train::preprocessing'}
  dataloader: {_target_: medvit.engines.loader.StepLoader, dataset: '@train::dataset', device: '@device', batch_size: '@batch_size',
    accumulation_steps: '@accumulation_steps', num_workers: '@num_workers'}
  augmentation: {_target_: medvit.transforms.augment.Augment, plan: '@plan', level: '@augmentation'}
  inferer: {_target_: SimpleInferer}
  handlers:
  - {_target_: medvit.engines.validation.Validation, validator: '@validate::evaluator', interval: '@val_interval'}
  - {_target_: medvit.engines.progress.ProgressDisplay, score_name: '$@validate::scorer.name'}
  - {_target_: medvit.reports.tensorboard.TensorBoardLog, folder: $@experiment.folder.tensorboard, validator: '@validate::evaluator',
    config: $@experiment.config, settings: $@experiment.hyperparameters}
  trainer:
    _target_: medvit.engines.trainer.Trainer
    device: '@device'
    max_epochs: '@max_epochs'
    iterations_per_epoch: '@iterations_per_epoch'
    max_minutes: '@max_minutes'
    warmup: '@warmup'
    train_data_loader: '@train::dataloader'
    augmentation: '@train::augmentation'
    network: '@network'
    inferer: '@train::inferer'
    loss_function: '@loss'
    optimizer: '@optimizer'
    weights: {_target_: medvit.engines.weights.WeightKeeper, network: '@network', ema_decay: '@ema_decay', final: '@final_weights',
      patience: '@patience'}
    precision: '@precision'
    accumulation_steps: '@accumulation_steps'
    max_grad_norm: '@max_grad_norm'
    compile: '@compile'
    seed: '@seed'
    train_handlers: '@train::handlers'
validate:
  dataset: {_target_: medvit.data.sampling.CachedVolumes, data: $@experiment.split.val, cache: '@cache', plan: '@plan'}
  inferer: {_target_: medvit.engines.inferers.WindowInferer, plan: '@plan', roi_size: '@roi_size', overlap: 0.25}
  scorer: {_target_: medvit.engines.scorers.DiceScorer, plan: '@plan'}
  handlers: []
  evaluator: {_target_: medvit.engines.validation.Validator, device: '@device', dataset: '@validate::dataset', network: '@network',
    inferer: '@validate::inferer', scorer: '@validate::scorer', precision: '@precision', val_handlers: '@validate::handlers'}
run:
- {_target_: medvit.bundle.training.run_training, experiment: '@experiment', trainer: '@train::trainer'}
