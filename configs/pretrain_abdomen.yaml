# Trains the abdomen model from random weights, on scans that are simulated as it runs, and writes OUTPUT_DIR/abdomen.safetensors.
#   python -m monai.bundle run training --config_file configs/pretrain_abdomen.yaml --anatomy anatomy.csv
# train_abdomen.yaml fine-tunes the result, so keep the networks and the deterministic transforms of both configs equal.

# ---- Settings. Override any of them on the command line, as in --epochs 20.
anatomy: null             # a data list of labelled CTs or label maps to simulate from
procedural_count: $6 if @anatomy else 24  # procedural anatomies to add
horseshoe_count: $@procedural_count // (1 if @anatomy else 8)  # and horseshoe kidneys
output_dir: runs/pretrain_abdomen
cache_dir: $str(@output_dir) + '/cache'
model: null               # a model file to continue from, or shipped; null starts from random weights
fold: null                # zero-based fold of the anatomy list to exclude
folds: 3
seed: 0
localiser_epochs: 24
epochs: 50                # segmenter epochs
steps_per_epoch: 500
batch_size: 8
learning_rate: "$0.001 if @model else 0.004"
localiser_learning_rate: "@learning_rate"
warm_up_share: 0.02       # fraction of the steps over which the learning rate rises
decay_share: 0.75         # fraction of the steps over which it falls to 0
max_gradient_norm: 1.0
norm_momentum: 0.02       # low, so that the batch normalisation statistics average over many contrasts
val_interval: 10          # epochs between validations, on fixed simulated scans
mixed_precision: true
workers: 0                # simulating processes; with a GPU, set it to the number of free cores
reuse: 1                  # batches that each sample is in; with a GPU, 4 or more keeps it busy
share_cases: false        # send paths to a remote MLflow store

# ---- Stage inputs. All transforms except Rand* are stored in the model. The simulator varies the pose and the box.
localiser_transforms:
- {_target_: renalkit.workflow.ScaleScand, window_hu: [-125, 275]}
- {_target_: renalkit.workflow.WholeScand, shape: [80, 64, 64], spacing_mm: 5, voxels_per_mean: 2.5}
- {_target_: renalkit.workflow.AnyContrastd}
- {_target_: renalkit.workflow.RandGammad, channel: 1}
- {_target_: renalkit.workflow.OutlineChanneld}
segmenter_transforms:
- {_target_: renalkit.workflow.ScaleScand, window_hu: [-125, 275]}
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

# ---- Networks, losses and optimiser. Each network takes 4 channels.
# With organs, the localiser's classes continue after the kidneys with 3 liver, 4 spleen, 5 liver cyst, 6 spinal canal and 7 aorta.
# With lesions, the segmenter's continue after 1 parenchyma and 2 cyst with 3 pelvis, 4 solid mass and 5 cyst wall.
# A model to continue from gains the classes that it lacks.
organs: true
lesions: true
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
earlier: {_target_: renalkit.workflow.bundle_model, _disabled_: $not @model, model: "@model", shipped: abdomen, root: "@bundle_root"}
output:
  {_target_: renalkit.workflow.ModelOutput, output_dir: "@output_dir", name: abdomen.safetensors, method: abdomen, config: train_abdomen.yaml,
   volume_of: whole_kidney, tracker: "@tracker", earlier: "@earlier"}
steps:
  localiser: {_target_: renalkit.workflow.recorded_steps, transforms: "@localiser_transforms", settings: "@settings"}
  segmenter: {_target_: renalkit.workflow.recorded_steps, transforms: "@segmenter_transforms", settings: "@settings"}
recipe:
  {_target_: renalkit.workflow.cascade_recipe, steps: "@steps", finder: "@detector", search: "@search", evidence: "@evidence",
   cysts: "@cysts", organs: "@organs", lesions: "@lesions"}
simulated:
  {_target_: renalkit.workflow.SimulatedExamples, share: 1, anatomy: "@anatomy", cases: [], fold: "@fold", folds: "@folds",
   procedural_count: "@procedural_count", horseshoe_count: "@horseshoe_count", cache_dir: "@cache_dir", recipe: "@recipe"}
networks: {_target_: renalkit.workflow.starting_networks, networks: "@network_def", earlier: "@earlier", norm_momentum: "@norm_momentum"}
engine:
  {_target_: renalkit.workflow.NetworkTrainer, _mode_: callable, optimiser: "@optimiser_class", inferer: "@train::inferer",
   device: "@device", epoch_length: "@steps_per_epoch", batch_size: "@batch_size", val_interval: "@val_interval", workers: "@workers",
   warm_up_share: "@warm_up_share", decay_share: "@decay_share", max_gradient_norm: "@max_gradient_norm", reuse: "@reuse",
   train_handlers: "@train::handlers"}
locate:                   # the localiser
  dataset: {_target_: renalkit.workflow.StageDataset, source: null, stage: localiser, steps: "@steps::localiser", seed: "@seed", simulated: "@simulated"}
  trainer:
    {_target_: "@engine", network: $@networks.localiser, dataset: "@locate::dataset", loss_function: "@localiser_loss",
     max_epochs: "@localiser_epochs", optimiser: "$lambda parameters: @optimiser_class(parameters, lr=@localiser_learning_rate)"}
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
