# Trains the DCE cascade from random weights, on scans that are simulated as it runs, and writes OUTPUT_DIR/model.pt.
#   python -m monai.bundle run training --config_file configs/pretrain_dce.yaml --anatomy anatomy.csv
# train.yaml fine-tunes the result, so keep the networks and the deterministic transforms of both configs equal.

# ---- Settings. Override any of them on the command line, as in --epochs 20.
anatomy: null             # a data list of labelled CTs or label maps to simulate from
procedural_count: $3 if @anatomy else 24  # procedural anatomies to add
curves: null              # a table of measured curves, as `renalkit gfr` reads, which some series follow
output_dir: runs/pretrain_dce
cache_dir: $str(@output_dir) + '/cache'
model: null               # a model file to continue from, or shipped; null starts from random weights
fold: null                # zero-based fold of the anatomy list to exclude
folds: 3
seed: 0
localiser_epochs: 16
epochs: 32                # segmenter epochs
steps_per_epoch: 500
batch_size: 8
learning_rate: "$0.001 if @model else 0.004"
warm_up_share: 0.02       # fraction of the steps over which the learning rate rises
decay_share: 0.75         # fraction of the steps over which it falls to 0
max_gradient_norm: 1.0
norm_momentum: 0.02       # low, so that the batch normalisation statistics average over many contrasts
val_interval: 10          # epochs between validations, on fixed simulated scans
mixed_precision: true
workers: 0                # simulating processes; with a GPU, set it to the number of free cores
reuse: 1                  # batches that each sample is in; with a GPU, 8 or more keeps it busy
share_cases: false        # send paths to a remote MLflow store

# ---- Stage inputs. All transforms except Rand* are stored in the model and reapplied at inference.
# MONAI's dictionary transforms may be added, with the keys image and label.
localiser_fill_mm: 20     # radius of the closing that fills cavities in the localiser's target
localiser_transforms:
- {_target_: renalkit.workflow.TimeWindowsd, edges_s: [0, 12, 30, 70, 150]}
- {_target_: renalkit.workflow.RandFieldOfViewd, most: [0.1, 0.15, 0.2]}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 15, scale_range: [0.5, 1.25], stretch: 0.2, mirror_share: 0.5}
- {_target_: renalkit.workflow.RandBoxd, spread: 0.06}
- {_target_: renalkit.workflow.WholeScand, shape: [64, 48, 64]}
- {_target_: renalkit.workflow.RandTimingd, blend: 0.4, short_share: 0.1}
- {_target_: renalkit.workflow.ScaleChannelsd, first_apart: true}
- {_target_: renalkit.workflow.RandIntensityd, gain: 0.3, bias: 0.3, noise: 0.15, gamma: 0.3}
segmenter_transforms:
- {_target_: renalkit.workflow.TimeWindowsd, edges_s: [0, 8, 16, 28, 45, 70, 110, 170, 300]}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 30, stretch: 0.15}
- {_target_: renalkit.workflow.RandBoxd, spread: 0.04}
- {_target_: renalkit.workflow.CropToKidneyd, shape: [64, 48, 96], margin: 0.1, mirror_left: true}
- {_target_: renalkit.workflow.RandTimingd, blend: 0.6, short_share: 0.15}
- {_target_: renalkit.workflow.ScaleChannelsd, first_apart: true}
- {_target_: renalkit.workflow.RandIntensityd, gain: 0.12, bias: 0.2, noise: 0.12, gamma: 0.3}

# ---- Postprocessing of the networks' output. These settings are also stored in the model.
detector: {_target_: renalkit.workflow.KidneyDetector, least_voxels: 12, debris_share: 0.1}  # selects one region per side
search: {_target_: renalkit.workflow.BoxSearch, tolerance: 0.06, contact_share: 0.01, least_piece_share: 0.1}
# Confidence is the network's certainty, multiplied by one factor per feature below. A factor is 0 at the first limit
# and 1 at the second. renalkit.measure.confidence defines the features.
# The limits were tuned on deliberately degraded simulated series.
evidence: {located_share: [0.1, 0.7], enhancement: [0.03, 0.2], jitter: [5, 0.4], edge_support: [0.05, 0.3]}

# ---- Networks, loss and optimiser. Either network may be a MONAI network, such as SegResNet.
localiser_network:
  _target_: renalkit.cascade.unet.UNet
  in_channels: $@recipe.localiser.channel_count
  classes: 3
  filters: [16, 32, 48, 64]
  convolutions: [1, 2, 2, 2]
  strided: true
  normalise_all: true
  patch: 2
segmenter_network:
  _target_: renalkit.cascade.unet.UNet
  in_channels: $@recipe.segmenter.channel_count
  classes: $1 + len(@recipe.parts)
  filters: [32, 48, 64, 96]
  convolutions: [1, 2, 2, 2]
  strided: true
  normalise_all: true
  patch: 2
network_def: {_target_: renalkit.workflow.Cascade, localiser: "@localiser_network", segmenter: "@segmenter_network"}
loss: {_target_: renalkit.cascade.losses.DiceCrossEntropy}
optimiser_class: {_target_: renalkit.cascade.optimiser.OrthogonalAdam, _mode_: callable, lr: "@learning_rate"}

# ---- Component definitions.
bundle_root: null         # bundle directory whose models/ contains the shipped models; null uses this bundle
settings: {_target_: renalkit.workflow.Settings}
device: {_target_: renalkit.workflow.best_device}
tracker: {_target_: renalkit.workflow.Tracker, settings: "@settings", output_dir: "@output_dir", share_cases: "@share_cases"}
earlier: {_target_: renalkit.workflow.bundle_model, _disabled_: $not @model, model: "@model", shipped: cascade, root: "@bundle_root"}
output:
  {_target_: renalkit.workflow.ModelOutput, output_dir: "@output_dir", name: model.pt, method: cascade, config: train.yaml,
   volume_of: parenchyma, tracker: "@tracker", earlier: "@earlier"}
steps:
  localiser: {_target_: renalkit.workflow.recorded_steps, transforms: "@localiser_transforms", settings: "@settings"}
  segmenter: {_target_: renalkit.workflow.recorded_steps, transforms: "@segmenter_transforms", settings: "@settings"}
recipe:
  {_target_: renalkit.workflow.cascade_recipe, steps: "@steps", finder: "@detector", search: "@search", evidence: "@evidence",
   compartments: true}
simulated:
  {_target_: renalkit.workflow.SimulatedExamples, share: 1, anatomy: "@anatomy", cases: [], fold: "@fold", folds: "@folds",
   procedural_count: "@procedural_count", cache_dir: "@cache_dir", recipe: "@recipe", fill_mm: "@localiser_fill_mm", curves: "@curves"}
networks: {_target_: renalkit.workflow.starting_networks, networks: "@network_def", earlier: "@earlier", norm_momentum: "@norm_momentum"}
engine:
  {_target_: renalkit.workflow.NetworkTrainer, _mode_: callable, optimiser: "@optimiser_class", inferer: "@train::inferer",
   device: "@device", epoch_length: "@steps_per_epoch", batch_size: "@batch_size", val_interval: "@val_interval", workers: "@workers",
   warm_up_share: "@warm_up_share", decay_share: "@decay_share", max_gradient_norm: "@max_gradient_norm", reuse: "@reuse",
   train_handlers: "@train::handlers"}
locate:                   # the localiser
  dataset: {_target_: renalkit.workflow.StageDataset, source: null, stage: localiser, steps: "@steps::localiser", seed: "@seed", simulated: "@simulated"}
  trainer: {_target_: "@engine", network: $@networks.localiser, dataset: "@locate::dataset", loss_function: "@loss", max_epochs: "@localiser_epochs"}
train:                    # the segmenter, under MONAI's standard ids
  dataset: {_target_: renalkit.workflow.StageDataset, source: null, stage: segmenter, steps: "@steps::segmenter", seed: "@seed", simulated: "@simulated"}
  inferer: {_target_: renalkit.workflow.HalfPrecisionInferer, enabled: "@mixed_precision"}
  handlers:
  - {_target_: renalkit.workflow.LogTraining, tracker: "@tracker"}
  - {_target_: renalkit.workflow.ResumeTraining, settings: "@settings", output_dir: "@output_dir", seed: "@seed"}
  trainer: {_target_: "@engine", network: $@networks.segmenter, dataset: "@train::dataset", loss_function: "@loss", max_epochs: "@epochs"}

initialize: [{_target_: renalkit.workflow.start_ranks}, {_target_: renalkit.threads.keep_freed_memory}]
training:
  {_target_: renalkit.workflow.train_cascade, _requires_: $torch.manual_seed(@seed), output: "@output", settings: "@settings",
   trainers: ["@locate::trainer", "@train::trainer"], simulated: "@simulated", recipe: "@recipe", half_precision_file: true}
run: "@training"
finalize: [{_target_: renalkit.workflow.stop_ranks}]
