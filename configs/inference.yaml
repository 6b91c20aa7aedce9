# Segments every case with the cascade, and writes a directory per case, summary.csv and index.html.
#   python -m monai.bundle run inference --config_file configs/inference.yaml --data_list cases.csv

# ---- Settings. Override any of them on the command line, as in --output_dir results.
data_list: null           # CSV or Decathlon JSON; null simulates a cohort
dataset_dir: null         # base directory of the data list's relative paths; null uses the data list's directory
output_dir: runs/cascade_inference
model: null               # a model file; null uses the shipped model
fold: null                # zero-based fold to process; null processes all cases
folds: 5
also: null                # additional output formats: seg.nrrd, dicom-seg, dicom-sr
same_patient: false       # report growth even if a subject's scans do not appear to match
share_cases: false        # send images, paths and case names to a remote MLflow store
simulate: dce
simulated_cases: 2
# Every GFR option in docs/dce.md is a setting too, here or on the command line, as in --haematocrit 0.38 or --trust_aorta yes.

# ---- Processing. The inferer applies the training transforms that are stored in the model file.
opened: {_target_: renalkit.workflow.bundle_model, model: "@model", shipped: cascade, root: "@bundle_root"}
network_def: {_target_: renalkit.workflow.open_networks, model: "@opened"}
preprocessing:            # MONAI transforms on the key image may be appended
  _target_: Compose
  transforms:
  - {_target_: renalkit.workflow.LoadScand, keys: image, model: "@opened"}
inferer:                  # the localiser finds each kidney's box, and the segmenter runs on a crop around it
  _target_: renalkit.workflow.ModelInferer
  model: "@opened"
  steps:                  # null uses the model's value; a whole step, such as renalkit.workflow.BoxSearch, may also be listed
  - {_target_: renalkit.workflow.override_step, model: "@opened", name: CropToKidneyd, shape: null, margin: null, margin_mm: null,
     mirror_left: null, voxels_per_mean: null}
  - {_target_: renalkit.workflow.override_step, model: "@opened", name: KidneyDetector, least_voxels: null, debris_share: null}
postprocessing:           # applied to the key pred, which has 1 for the right kidney and 2 for the left
  _target_: Compose
  transforms: []          # such as {_target_: KeepLargestConnectedComponentd, keys: pred, applied_labels: [1, 2]}
handlers:
- {_target_: renalkit.workflow.CaseProgress}
- {_target_: renalkit.workflow.SaveResults, results: "@results", tracker: "@tracker"}

# ---- Component definitions.
bundle_root: null         # bundle directory whose models/ contains the shipped models; null uses this bundle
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
  name: cascade inference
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
