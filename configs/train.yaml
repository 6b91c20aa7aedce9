# Fine-tunes both U-Nets of the DCE cascade, or trains other networks from random weights, and writes OUTPUT_DIR/model.pt.
#   python -m monai.bundle run training --config_file configs/train.yaml --data_list cases.csv

# ---- Settings. Override any of them on the command line, as in --epochs 40.
data_list: null           # CSV or Decathlon JSON; null simulates a cohort
dataset_dir: null         # base directory of the data list's relative paths; null uses the data list's directory
kidney_values: null       # label values as RIGHT,LEFT, if the labels contain other organs
output_dir: runs/cascade
cache_dir: $str(@output_dir) + '/cache'
model: auto               # a file, shipped, or null for random weights; auto is shipped unless the networks or channels differ
# Fraction of samples simulated during training, on which the starting model's output is preserved.
simulated_share: $0.25 if @earlier and @earlier.recipe.localiser.takes_series else 0
compartments: $bool(@earlier and @earlier.recipe.compartments)  # whether the segmenter labels cortex, medulla and pelvis
fold: null                # zero-based fold to exclude from training
folds: 5
validation_share: 0.15    # fraction of subjects held out to select the best checkpoint
volume_of: parenchyma     # the structure that the labels cover: parenchyma or whole_kidney
seed: 0
localiser_epochs: 12
epochs: 14                # segmenter epochs
steps_per_epoch: 50
batch_size: 4
learning_rate: "$0.0005 if @earlier else 0.008"
decay_learning_rate: true
val_interval: 2
patience_epochs: 6        # stop a stage after this many epochs without a higher validation Dice
mixed_precision: true
workers: 0                # data-loading processes; increase when training on a GPU
share_cases: false        # send images, paths and case names to a remote MLflow store
simulate: dce
simulated_cases: 24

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
cases:
  {_target_: renalkit.workflow.open_cohort, data_list: "@data_list", dataset_dir: "@dataset_dir", kidney_values: "@kidney_values",
   output_dir: "@output_dir", simulate: "@simulate", simulated_cases: "@simulated_cases", simulation_seed: 1}
earlier:
  {_target_: renalkit.workflow.select_starting_model, model: "@model", shipped: cascade, root: "@bundle_root", steps: "@steps",
   settings: "@settings"}
output:
  {_target_: renalkit.workflow.ModelOutput, output_dir: "@output_dir", name: model.pt, method: cascade, config: train.yaml,
   volume_of: "@volume_of", tracker: "@tracker", earlier: "@earlier"}
steps:
  localiser: {_target_: renalkit.workflow.recorded_steps, transforms: "@localiser_transforms", settings: "@settings"}
  segmenter: {_target_: renalkit.workflow.recorded_steps, transforms: "@segmenter_transforms", settings: "@settings"}
recipe:
  {_target_: renalkit.workflow.cascade_recipe, steps: "@steps", finder: "@detector", search: "@search", evidence: "@evidence",
   compartments: "@compartments"}
cache:
  {_target_: renalkit.workflow.ExampleCache, cases: "@cases", recipe: "@recipe", folder: "@cache_dir", fold: "@fold", folds: "@folds",
   validation_share: "@validation_share", fill_mm: "@localiser_fill_mm", earlier: "@earlier"}
simulated:
  {_target_: renalkit.workflow.SimulatedExamples, share: "@simulated_share", anatomy: null, cases: "@cases", fold: "@fold",
   folds: "@folds", recipe: "@recipe", fill_mm: "@localiser_fill_mm"}
networks: {_target_: renalkit.workflow.starting_networks, networks: "@network_def", earlier: "@earlier", keep_statistics: true}
engine:
  {_target_: renalkit.workflow.NetworkTrainer, _mode_: callable, optimiser: "@optimiser_class", inferer: "@train::inferer",
   device: "@device", epoch_length: "@steps_per_epoch", batch_size: "@batch_size", val_interval: "@val_interval",
   decay_learning_rate: "@decay_learning_rate", workers: "@workers", train_handlers: "@train::handlers"}
locate:                   # the localiser
  dataset: {_target_: renalkit.workflow.StageDataset, source: "@cache", stage: localiser, steps: "@steps::localiser", seed: "@seed", simulated: "@simulated"}
  trainer: {_target_: "@engine", network: $@networks.localiser, dataset: "@locate::dataset", loss_function: "@loss", max_epochs: "@localiser_epochs"}
train:                    # the segmenter, under MONAI's standard ids
  dataset: {_target_: renalkit.workflow.StageDataset, source: "@cache", stage: segmenter, steps: "@steps::segmenter", seed: "@seed", simulated: "@simulated"}
  inferer: {_target_: renalkit.workflow.HalfPrecisionInferer, enabled: "@mixed_precision"}
  handlers:
  - {_target_: renalkit.workflow.LogTraining, tracker: "@tracker"}
  - {_target_: renalkit.workflow.KeepBest, patience_epochs: "@patience_epochs"}
  - {_target_: renalkit.workflow.ResumeTraining, settings: "@settings", output_dir: "@output_dir", seed: "@seed"}
  trainer:
    {_target_: "@engine", network: $@networks.segmenter, dataset: "@train::dataset", loss_function: "@loss", max_epochs: "@epochs",
     inferer: "@train::inferer", train_handlers: "@train::handlers"}

initialize: [{_target_: renalkit.workflow.start_ranks}, {_target_: renalkit.threads.keep_freed_memory}]
training:
  {_target_: renalkit.workflow.train_cascade, _requires_: $torch.manual_seed(@seed), output: "@output", cache: "@cache",
   trainers: ["@locate::trainer", "@train::trainer"], settings: "@settings", simulated: "@simulated"}
run: "@training"
cross_validation:
  {_target_: renalkit.workflow.cross_validate, settings: "@settings", evaluation_config: evaluate.yaml, tracker: "@tracker",
   output_dir: "@output_dir"}
finalize: [{_target_: renalkit.workflow.stop_ranks}]
