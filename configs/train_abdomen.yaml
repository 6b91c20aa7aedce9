# Fine-tunes the abdomen model on labelled CT or MRI, and writes OUTPUT_DIR/abdomen.safetensors.
#   python -m monai.bundle run training --config_file configs/train_abdomen.yaml --data_list cases.csv

# ---- Settings. Override any of them on the command line, as in --epochs 20.
data_list: null           # CSV or Decathlon JSON; null simulates a cohort
dataset_dir: null         # base directory of the data list's relative paths; null uses the data list's directory
kidney_values: null       # label values as RIGHT,LEFT and any cyst values, if the labels contain other organs
output_dir: runs/abdomen
cache_dir: $str(@output_dir) + '/cache'
model: abdomen            # the shipped model, a file, or null to train from random weights
simulated_share: 0.25     # fraction of samples simulated during training, on which the starting model's output is preserved
anatomy: null             # a data list of labelled CTs or label maps to simulate from, besides procedural anatomies
fold: null                # zero-based fold to exclude from training
folds: 5
validation_share: 0.15    # fraction of subjects held out to select the best checkpoint
volume_of: whole_kidney   # the structure that the labels cover: parenchyma or whole_kidney
seed: 0
localiser_epochs: 2
epochs: 8                 # segmenter epochs
steps_per_epoch: 50
batch_size: 2
learning_rate: "$0.0003 if @model else 0.004"
decay_learning_rate: true
val_interval: 1
patience_epochs: 4        # stop a stage after this many epochs without a higher validation Dice
mixed_precision: true
workers: 0                # data-loading processes; increase when training on a GPU
share_cases: false        # send images, paths and case names to a remote MLflow store
simulate: mri
simulated_cases: 4

# ---- Stage inputs. All transforms except Rand* are stored in the model and reapplied at inference.
# MONAI's dictionary transforms may be added, with the keys image and label. Simulated samples skip the random transforms
# before the view (WholeScand or CropToKidneyd).
localiser_fill_mm: 0
localiser_transforms:
- {_target_: renalkit.workflow.ScaleScand, window_hu: [-125, 275]}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 15, stretch: 0.1}
- {_target_: renalkit.workflow.RandCropPositiond, reach: [0.08, 0.1, 0.25]}
- {_target_: renalkit.workflow.WholeScand, shape: [80, 64, 64], spacing_mm: 5, voxels_per_mean: 2.5}
- {_target_: renalkit.workflow.AnyContrastd}
- {_target_: renalkit.workflow.RandGammad, channel: 1}
- {_target_: renalkit.workflow.OutlineChanneld}
segmenter_transforms:
- {_target_: renalkit.workflow.ScaleScand, window_hu: [-125, 275]}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 15, stretch: 0.1}
- {_target_: renalkit.workflow.RandBoxd, spread: 0.07}
- {_target_: renalkit.workflow.CropToKidneyd, shape: [80, 80, 112], margin: 0.12, margin_mm: 6, mirror_left: true, voxels_per_mean: 2.5}
- {_target_: renalkit.workflow.AnyContrastd}
- {_target_: renalkit.workflow.RandGammad, channel: 1}
- {_target_: renalkit.workflow.RandOutlinesd, share: 0.45, optional_channel: 2}
- {_target_: renalkit.workflow.OutlineChanneld}

# ---- Postprocessing of the networks' output. These settings are also stored in the model.
detector: {_target_: renalkit.workflow.KidneyDetector, least_voxels: 12, debris_share: 0.1}  # selects one region per side
search:
  {_target_: renalkit.workflow.BoxSearch, least_passes: 2, first_margin: 0.1, later_margin: 0.02, tolerance: 0.08, within_scan: true,
   contact_share: 0.004, bridge_probability: 0.3, diagonal: false, thin_weight: 0.01, least_piece_share: 0.35, brief_below_ml: 300}
cysts: {_target_: renalkit.workflow.CystRule}
# Confidence is the network's certainty, multiplied by one factor per feature below. A factor is 0 at the first limit
# and 1 at the second. renalkit.measure.confidence defines the features.
# The limits were tuned on deliberately degraded real scans.
evidence:
  decisiveness: [-0.4, 0.8]      # a correct segmentation scores about 0.82
  mri_decisiveness: [-0.1, 0.8]  # on MRI, the same uncertainty indicates a worse mask
  located_dice: [-0.6, 0.7]      # the localiser has 5 mm voxels, so its Dice with the mask is never high
  unlocated: [0.6, 0.23]         # the localiser can miss a polycystic lobe, but an organ mislabelled as a cyst is larger
  edge_support: [0.01, 0.08]     # rejects noise, which has no edges
  steadiness: [0.2, 0.94]        # Dice between the last two passes, which use different boxes
  walled_in: [0.35, 0.15]        # rejects a region enclosed by bone, such as the brain
  outline_filled: [0, 0.45]      # an outline may include the hilum, or be oversized by a wide brush
  outline_located: [-0.9, 0.3]   # localiser overlap with the outline; 0 for an outline on the spleen

# ---- Networks, losses and optimiser. Each network takes 4 channels; to change one, set model to null.
# With organs, the localiser's classes continue after the kidneys with 3 liver, 4 spleen, 5 liver cyst, 6 spinal canal and 7 aorta.
# With lesions, the segmenter's continue after 1 parenchyma and 2 cyst with 3 pelvis, 4 solid mass and 5 cyst wall.
organs: $bool(@earlier and @earlier.recipe.organs)
lesions: $bool(@earlier and @earlier.recipe.lesions)
localiser_network:
  _target_: renalkit.cascade.unet.UNet
  in_channels: 4
  classes: $@recipe.class_counts['localiser']
  filters: [32, 48, 64, 96]
  convolutions: [1, 1, 2, 2]
  strided: true
  normalise_all: true
  patch: 2
segmenter_network:
  {_target_: renalkit.cascade.unet.UNet, in_channels: 4, classes: "$@recipe.class_counts['segmenter']", filters: [32, 64, 96, 128],
   convolutions: [1, 2, 2, 3], strided: true, normalise_all: true, patch: 2}
network_def: {_target_: renalkit.workflow.Cascade, localiser: "@localiser_network", segmenter: "@segmenter_network"}
localiser_loss:
  {_target_: renalkit.cascade.losses.DiceCrossEntropy, unions: [[1], [2], [3, 5], [4], [6], [7]], weights: [0.5, 0.5, 0.4, 0.25, 0.04, 0.04]}
loss: {_target_: renalkit.cascade.losses.DiceCrossEntropy, unions: [[1, 2, 4, 5], [3], [4]], weights: [1, 0.03, 0.1]}
optimiser_class: {_target_: renalkit.cascade.optimiser.OrthogonalAdam, _mode_: callable, lr: "@learning_rate"}

# ---- Component definitions.
bundle_root: null         # bundle directory whose models/ contains the shipped models; null uses this bundle
settings: {_target_: renalkit.workflow.Settings}
device: {_target_: renalkit.workflow.best_device}
tracker: {_target_: renalkit.workflow.Tracker, settings: "@settings", output_dir: "@output_dir", share_cases: "@share_cases"}
cases:
  {_target_: renalkit.workflow.open_cohort, data_list: "@data_list", dataset_dir: "@dataset_dir", kidney_values: "@kidney_values",
   output_dir: "@output_dir", simulate: "@simulate", simulated_cases: "@simulated_cases", simulation_seed: 1}
earlier: {_target_: renalkit.workflow.bundle_model, _disabled_: $not @model, model: "@model", shipped: abdomen, root: "@bundle_root"}
output:
  {_target_: renalkit.workflow.ModelOutput, output_dir: "@output_dir", name: abdomen.safetensors, method: abdomen, config: train_abdomen.yaml,
   volume_of: "@volume_of", tracker: "@tracker", earlier: "@earlier"}
steps:
  localiser: {_target_: renalkit.workflow.recorded_steps, transforms: "@localiser_transforms", settings: "@settings"}
  segmenter: {_target_: renalkit.workflow.recorded_steps, transforms: "@segmenter_transforms", settings: "@settings"}
recipe:
  {_target_: renalkit.workflow.cascade_recipe, steps: "@steps", finder: "@detector", search: "@search", evidence: "@evidence",
   cysts: "@cysts", organs: "@organs", lesions: "@lesions"}
cache:
  {_target_: renalkit.workflow.ExampleCache, cases: "@cases", recipe: "@recipe", folder: "@cache_dir", fold: "@fold", folds: "@folds",
   validation_share: "@validation_share", fill_mm: "@localiser_fill_mm", room: 0.5, earlier: "@earlier"}
simulated:
  {_target_: renalkit.workflow.SimulatedExamples, share: "@simulated_share", anatomy: "@anatomy", cases: "@cases", fold: "@fold",
   folds: "@folds", cache_dir: "@cache_dir", recipe: "@recipe"}
networks: {_target_: renalkit.workflow.starting_networks, networks: "@network_def", earlier: "@earlier", keep_statistics: true}
engine:
  {_target_: renalkit.workflow.NetworkTrainer, _mode_: callable, optimiser: "@optimiser_class", inferer: "@train::inferer",
   device: "@device", epoch_length: "@steps_per_epoch", batch_size: "@batch_size", val_interval: "@val_interval",
   decay_learning_rate: "@decay_learning_rate", workers: "@workers", train_handlers: "@train::handlers"}
locate:                   # the localiser
  dataset: {_target_: renalkit.workflow.StageDataset, source: "@cache", stage: localiser, steps: "@steps::localiser", seed: "@seed", simulated: "@simulated"}
  trainer: {_target_: "@engine", network: $@networks.localiser, dataset: "@locate::dataset", loss_function: "@localiser_loss", max_epochs: "@localiser_epochs"}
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
  {_target_: renalkit.workflow.cross_validate, settings: "@settings", evaluation_config: evaluate_abdomen.yaml, tracker: "@tracker",
   output_dir: "@output_dir"}
finalize: [{_target_: renalkit.workflow.stop_ranks}]
