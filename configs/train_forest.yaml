# Trains the geodesic forest on CT or MRI, and writes OUTPUT_DIR/forest.safetensors.
#   python -m monai.bundle run training --config_file configs/train_forest.yaml --data_list cases.csv
# Run the cross_validation job instead of training to train and score every fold.

# ---- Settings. Override any of them on the command line, as in --patches 64.
data_list: null           # CSV or Decathlon JSON; null simulates a cohort
dataset_dir: null         # base directory of the data list's relative paths; null uses the data list's directory
kidney_values: null       # label values as RIGHT,LEFT, if the labels contain other organs
output_dir: runs/forest
model: null               # train new trees with this model's transforms and stages; the settings here still apply
keep_trees: false         # add the new trees to that model's trees, and keep its U-Net unless a new one is trained
fold: null                # zero-based fold to exclude from training
folds: 5
volume_of: whole_kidney   # the structure that the labels cover: whole_kidney or parenchyma
seed: 0
patches: 200              # augmented copies extend the kidney patches to this count; each uses 25 MB
trees: 8                  # trees per stage
samples_per_tree: 40000
refine: true              # refine the forest's output with a small U-Net; false uses the forest alone
refiner_steps: 1500       # U-Net training steps, at 50 per epoch
validation_share: 0.15    # fraction of subjects held out to select the U-Net's best checkpoint
patience_epochs: 12       # stop the U-Net after this many epochs without a higher validation Dice
anchor_to_outline: true   # keep only components connected to the outline, and match the outline on its slice
least_confidence: 0.3     # a region below this stays in the mask only if renalkit.qc.presence accepts it
share_cases: false        # send images, paths and case names to a remote MLflow store
simulate: ct
simulated_cases: 6

# ---- Forest inputs. These transforms are stored in the model and reapplied at inference.
intensity:                # scales the scan to [0, 1]; a MONAI transform such as ScaleIntensityRanged may replace it
- {_target_: renalkit.workflow.ScaleScand, window_hu: [-125, 275], mri_percentile: 99.5}
transforms:               # later stages' geodesics also use this mm_per_hu; an MRI's range is treated as the HU window
- {_target_: renalkit.workflow.AroundEachKidneyd, spacing_mm: 2.0, shape: [64, 64, 96]}
- {_target_: renalkit.workflow.GeodesicDistanced, mm_per_hu: 0.5, max_mm: 200, seed_margin_mm: 2}
- {_target_: renalkit.workflow.OutlineGeometryd}
- {_target_: renalkit.workflow.OutlineAppearanced}

# Confidence is the network's certainty, multiplied by one factor per feature below. A factor is 0 at the first limit
# and 1 at the second. renalkit.measure.confidence defines the features.
# The limits were tuned on deliberately degraded real CTs.
evidence:
  consensus: [-0.5, 0.88]        # Dice between the final mask and the forest's mask
  outline_dice: [-1, 0.65]       # Dice with the outline, before the outline overrides the result
  edge_support: [0.05, 0.3]      # rejects noise, which has no edges
  walled_in: [0.35, 0.15]        # rejects a region enclosed by bone, such as the brain
  stops_short: [5, 0]            # an outline at a pole reduces the confidence by 20%
  located_dice: [-0.15, 0.82]    # applies if the localiser proposed the outlines
  outline_located: [-0.9, 0.3]   # applies to drawn outlines; 0 for an outline on the spleen

# ---- Training augmentation: random poses, contrast phases and outline errors.
augmentation:
  _target_: renalkit.forest.augment.Variation
  rotation_deg: 15
  stretch: 0.15
  enhancement_range: [0.1, 1.5]
  noise_hu: 12
  off_centre: 0.15
  sloppiness_mm: 2
  coronal_share: 0.25
  further_outline_share: 0.15

# ---- Forest stages. Each later stage takes the current estimate, and classifies voxels within band_mm of its surface.
stage:
  _target_: renalkit.forest.growing.Stage
  _mode_: callable
  trees: "@trees"
  samples_per_tree: "@samples_per_tree"
  features_per_node: 100
  thresholds_per_feature: 10
  max_depth: 18
  min_leaf_samples: 10
  max_split_samples: 1000
stages:
- {_target_: "@stage", stride: 2, max_offset_mm: 40, max_box_mm: 24}
- {_target_: "@stage", stride: 2, max_offset_mm: 40, max_box_mm: 24, band_mm: 14}
- {_target_: "@stage", stride: 1, max_offset_mm: 20, max_box_mm: 14, band_mm: 6}
context: {_target_: renalkit.workflow.AutoContext, max_mm: 80.0, core_mm: 3.0, core_posterior: 0.7}  # channels from the current estimate

# ---- U-Net refiner. Its inputs are the forest's channels and posterior. It is stored in the model file as ONNX.
forest_weight: 0.3        # weight of the forest's posterior in the final one; --model keeps that model's weight
refiner_transforms:
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 25, stretch: 0.12}
- {_target_: renalkit.workflow.RandCropPositiond, reach: [0.14, 0.14, 0.18]}
- {_target_: renalkit.workflow.WholeScand, shape: [48, 48, 64], spacing_mm: $@recipe.framing.spacing_mm}
- {_target_: renalkit.workflow.RandEnhancementd, gain_range: [0.7, 1.5]}
- {_target_: renalkit.workflow.RandHideChanneld, channel: -1, share: 0.5}  # the forest's posterior
refiner_network:
  {_target_: renalkit.cascade.unet.UNet, in_channels: $@recipe.channel_count + 1, classes: 2, filters: [16, 32, 48, 64],
   convolutions: [1, 2, 2, 1], strided: true, normalise_all: true, patch: 2}
refiner:
  _target_: renalkit.workflow.NetworkTrainer
  _mode_: callable
  network: "@refiner_network"
  dataset:
    {_target_: renalkit.workflow.StageDataset, source: "@refiner_examples", stage: refiner, seed: "@seed",
     steps: {_target_: renalkit.workflow.recorded_steps, transforms: "@refiner_transforms", settings: "@settings"}}
  loss_function: {_target_: renalkit.cascade.losses.DiceCrossEntropy}
  optimiser: {_target_: renalkit.cascade.optimiser.OrthogonalAdam, _mode_: callable, lr: 0.008}
  inferer: {_target_: renalkit.workflow.HalfPrecisionInferer}
  device: "@device"
  max_epochs: $max(round(@refiner_steps / 50), 1)
  epoch_length: $min(@refiner_steps, 50)
  batch_size: 4
  val_interval: 3
  train_handlers:
  - {_target_: renalkit.workflow.LogTraining, tracker: "@tracker"}
  - {_target_: renalkit.workflow.KeepBest, patience_epochs: "@patience_epochs"}
  - {_target_: renalkit.workflow.ResumeTraining, settings: "@settings", output_dir: "@output_dir", seed: "@seed"}

# ---- Component definitions.
bundle_root: null         # bundle directory whose models/ contains the shipped models; null uses this bundle
settings: {_target_: renalkit.workflow.Settings}
device: {_target_: renalkit.workflow.best_device}
tracker: {_target_: renalkit.workflow.Tracker, settings: "@settings", output_dir: "@output_dir", share_cases: "@share_cases"}
cases:
  {_target_: renalkit.workflow.open_cohort, data_list: "@data_list", dataset_dir: "@dataset_dir", kidney_values: "@kidney_values",
   output_dir: "@output_dir", simulate: "@simulate", simulated_cases: "@simulated_cases", simulation_seed: 1}
earlier: {_target_: renalkit.workflow.bundle_model, _disabled_: $not @model, model: "@model", shipped: forest, root: "@bundle_root"}
output:
  {_target_: renalkit.workflow.ModelOutput, output_dir: "@output_dir", name: forest.safetensors, method: forest, config: train_forest.yaml,
   volume_of: "@volume_of", tracker: "@tracker", earlier: "@earlier"}
recipe:
  _target_: renalkit.workflow.forest_recipe
  steps: {_target_: renalkit.workflow.recorded_steps, transforms: ["@intensity", "@transforms"], settings: "@settings"}
  stages: "@stages"
  context: "@context"
  forest_weight: "@forest_weight"
  anchoring: $@anchoring if @anchor_to_outline else None
  evidence: "@evidence"
  least_confidence: "@least_confidence"
  earlier: "@earlier"
anchoring: {_target_: renalkit.workflow.Anchoring}
refiner_examples:
  {_target_: renalkit.workflow.RefinerExamples, _disabled_: $not @refine, dataset: "@train::dataset", network: "@refiner_network",
   validation_share: "@validation_share"}
train:
  dataset: {_target_: renalkit.workflow.ForestExamples, recipe: "@recipe", cases: "@cases", fold: "@fold", folds: "@folds"}
  trainer:
    {_target_: renalkit.workflow.ForestTrainer, _requires_: $torch.manual_seed(@seed), output: "@output", dataset: "@train::dataset",
     augmentation: "@augmentation", patches: "@patches", seed: "@seed", settings: "@settings", refiner: "@refiner",
     refiner_examples: "@refiner_examples", keep_trees: "@keep_trees"}

initialize: ["@settings"]
training: $@train::trainer.run()
run: "@training"
cross_validation:
  {_target_: renalkit.workflow.cross_validate, settings: "@settings", evaluation_config: evaluate_forest.yaml, tracker: "@tracker",
   output_dir: "@output_dir"}
finalize: []
