# Segments every case with the forest, and writes a folder for each, summary.csv and index.html.
#   python -m monai.bundle run inference --config_file configs/inference_forest.yaml --data_list cases.csv

# ---- Settings. Any can be given on the command line, as in --output_dir results.
data_list: null           # CSV or Decathlon JSON; without one, a cohort is simulated
dataset_dir: null         # what its paths are relative to; its own folder by default
output_dir: runs/forest_inference
model: null               # the bundle's own by default
localiser_model: null     # proposes outlines; the bundle's own by default
fold: null                # only the cases of this fold, counted from 0
folds: 5
also: null                # further mask formats: seg.nrrd, dicom-seg
share_cases: false        # send pictures and case names to a remote MLflow store
simulate: ct
simulated_cases: 2

# ---- The work. The model's file holds its trees and the transforms that training declared.
network_def: {_target_: renalkit.pipeline.models.open_forest, model: "@model", root: "@bundle_root"}
localiser: {_target_: renalkit.pipeline.models.open_localiser, model: "@localiser_model", root: "@bundle_root"}
preprocessing:
- {_target_: renalkit.workflow.LoadScand, model: "@network_def"}
- {_target_: renalkit.workflow.LoadOutlinesd, model: "@network_def", localiser: "@localiser"}
- {_target_: renalkit.workflow.RecordedTransformsd, model: "@network_def"}  # the working grid and geodesic distances
inferer: {_target_: renalkit.workflow.ForestInferer}
postprocessing:
- {_target_: renalkit.workflow.Measured, results: "@results"}
handlers:
- {_target_: renalkit.workflow.CaseProgress}
- {_target_: renalkit.workflow.SaveResults, results: "@results", tracker: "@tracker"}

# ---- Wiring.
bundle_root: null
settings: {_target_: renalkit.workflow.checked_settings}
device: cpu
tracker: {_target_: renalkit.workflow.Tracker, settings: "@settings", output_dir: "@output_dir", share_cases: "@share_cases"}
cohort:
  {_target_: renalkit.workflow.open_cohort, data_list: "@data_list", dataset_dir: "@dataset_dir", kidney_values: null,
   output_dir: "@output_dir", simulate: "@simulate", simulated_cases: "@simulated_cases", simulation_seed: 7919}
cases: {_target_: renalkit.workflow.fold_or_all, cases: "@cohort", fold: "@fold", folds: "@folds"}
results:
  _target_: renalkit.cohort.results.CohortResults
  folder: "@output_dir"
  models: ["@network_def", "@localiser"]
  data_list: "@data_list"
  options:
    {_target_: renalkit.workflow.case_options, also: "@also"}
dataset: {_target_: renalkit.workflow.CaseDataset, cases: "@cases", transform: "@preprocessing", results: "@results"}
evaluator:
  _target_: renalkit.workflow.CaseEvaluator
  name: forest inference
  device: "@device"
  network: "@network_def"
  dataset: "@dataset"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
  tracker: "@tracker"

initialize: ["@settings", {_target_: renalkit.workflow.start_ranks}]
inference: $@evaluator.run()
run: "@inference"
finalize: [{_target_: renalkit.workflow.stop_ranks}]
