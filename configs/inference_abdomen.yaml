# Segments every case of CT or MRI, and writes a folder for each, summary.csv and index.html.
#   python -m monai.bundle run inference --config_file configs/inference_abdomen.yaml --data_list cases.csv

# ---- Settings. Any can be given on the command line, as in --output_dir results.
data_list: null           # CSV or Decathlon JSON; without one, a cohort is simulated
dataset_dir: null         # what its paths are relative to; its own folder by default
output_dir: runs/abdomen_inference
model: abdomen            # the bundle's own, or a file
fold: null                # only the cases of this fold, counted from 0
folds: 5
also: null                # further formats: seg.nrrd, dicom-seg, dicom-sr
same_patient: false       # give growth however unlike a subject's scans are
share_cases: false        # send pictures and case names to a remote MLflow store
simulate: mri
simulated_cases: 2

# ---- The work. The model's file holds the transforms that training declared, and the inferer replays them.
opened: {_target_: renalkit.workflow.bundle_model, model: "@model", shipped: abdomen, root: "@bundle_root"}
network_def: {_target_: renalkit.workflow.open_networks, model: "@opened"}
preprocessing:            # MONAI's transforms may follow, on image
  _target_: Compose
  transforms:
  - {_target_: renalkit.workflow.LoadScand, keys: image, model: "@opened"}
  - {_target_: renalkit.workflow.LoadOutlinesd}
recorded_crop: {_target_: renalkit.workflow.recorded_step, model: "@opened", name: CropToKidneyd}
inferer:                  # the localiser finds each kidney's box, and the segmenter works in a crop round that
  _target_: renalkit.workflow.ModelInferer
  model: "@opened"
  steps:                  # each replaces the model's own of its class; BoxSearch, which refits the boxes, is another
  - _target_: renalkit.workflow.CropToKidneyd
    shape: $@recorded_crop.shape
    margin: $@recorded_crop.margin
    margin_mm: $@recorded_crop.margin_mm
    mirror_left: $@recorded_crop.mirror_left
    voxels_per_mean: $@recorded_crop.voxels_per_mean
postprocessing:           # on pred, which has 1 for the right kidney and 2 for the left
  _target_: Compose
  transforms: []          # such as {_target_: KeepLargestConnectedComponentd, keys: pred, applied_labels: [1, 2]}
handlers:
- {_target_: renalkit.workflow.CaseProgress}
- {_target_: renalkit.workflow.SaveResults, results: "@results", tracker: "@tracker"}

# ---- Wiring.
bundle_root: null         # the bundle whose models/ holds the shipped models; this one by default
settings: {_target_: renalkit.workflow.Settings}
device: {_target_: renalkit.workflow.best_device}
tracker: {_target_: renalkit.workflow.Tracker, settings: "@settings", output_dir: "@output_dir", share_cases: "@share_cases"}
cohort:
  {_target_: renalkit.workflow.open_cohort, data_list: "@data_list", dataset_dir: "@dataset_dir", kidney_values: null,
   output_dir: "@output_dir", simulate: "@simulate", simulated_cases: "@simulated_cases", simulation_seed: 7919}
cases: {_target_: renalkit.workflow.fold_or_all, cases: "@cohort", fold: "@fold", folds: "@folds"}
results:
  {_target_: renalkit.workflow.cohort_results, output_dir: "@output_dir", model: "@opened", settings: "@settings",
   data_list: "@data_list", also: "@also", same_patient: "@same_patient"}
dataset: {_target_: renalkit.workflow.CaseDataset, cases: "@cases", transform: "@preprocessing", results: "@results"}
evaluator:
  _target_: renalkit.workflow.CaseEvaluator
  name: abdomen inference
  device: "@device"
  network: "@network_def"
  dataset: "@dataset"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
  tracker: "@tracker"

initialize: [{_target_: renalkit.workflow.start_ranks}]
inference: $@evaluator.run()
run: "@inference"
finalize: [{_target_: renalkit.workflow.stop_ranks}]
