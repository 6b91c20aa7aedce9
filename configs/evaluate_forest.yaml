# Scores the forest against labels, and writes scores.csv, scores_summary.csv and overlays.
#   python -m monai.bundle run evaluation --config_file configs/evaluate_forest.yaml --data_list cases.csv

# ---- Settings. Override any of them on the command line, as in --output_dir results.
data_list: null           # CSV or Decathlon JSON; null simulates a cohort
dataset_dir: null         # base directory of the data list's relative paths; null uses the data list's directory
kidney_values: null       # label values as RIGHT,LEFT, if the labels contain other organs
output_dir: runs/forest_evaluation
model: null               # a model file; null uses the shipped model
localiser_model: null     # the model file that locates the kidneys; null uses the shipped localiser
fold: null                # fold to score; null scores the test cases, else the validation cases, else all cases
folds: 5
outlines: drawn           # drawn: the data list's outlines, else the labels' middle slices; proposed: from the localiser
share_cases: false        # send images, paths and case names to a remote MLflow store
simulate: ct
simulated_cases: 4

# ---- Processing. The inferer applies the training transforms that are stored in the model file.
opened: {_target_: renalkit.workflow.bundle_model, model: "@model", shipped: forest, root: "@bundle_root", localiser: "@localiser_model"}
network_def: {_target_: renalkit.workflow.open_networks, model: "@opened"}
preprocessing:            # MONAI transforms on the key image may be appended
  _target_: Compose
  transforms:
  - {_target_: renalkit.workflow.LoadScand, keys: image, model: "@opened"}
  - {_target_: renalkit.workflow.LoadLabeld, keys: label}
  - {_target_: renalkit.workflow.LoadOutlinesd, source: "@outlines"}
inferer: {_target_: renalkit.workflow.ModelInferer, model: "@opened"}
postprocessing:           # applied to the key pred, which has 1 for the right kidney and 2 for the left
  _target_: Compose
  transforms: []          # such as {_target_: KeepLargestConnectedComponentd, keys: pred, applied_labels: [1, 2]}
handlers:
- {_target_: renalkit.workflow.CaseProgress}
- {_target_: renalkit.workflow.ScoreCases, output_dir: "@output_dir", tracker: "@tracker"}

# ---- Component definitions.
bundle_root: null         # bundle directory whose models/ contains the shipped models; null uses this bundle
settings: {_target_: renalkit.workflow.Settings}
device: {_target_: renalkit.workflow.best_device}
tracker: {_target_: renalkit.workflow.Tracker, settings: "@settings", output_dir: "@output_dir", share_cases: "@share_cases"}
cohort:
  {_target_: renalkit.workflow.open_cohort, data_list: "@data_list", dataset_dir: "@dataset_dir", kidney_values: "@kidney_values",
   output_dir: "@output_dir", simulate: "@simulate", simulated_cases: "@simulated_cases", simulation_seed: 7919}
cases: {_target_: renalkit.cohort.folds.evaluation_cases, cases: "@cohort", fold: "@fold", folds: "@folds"}
dataset: {_target_: renalkit.workflow.CaseDataset, cases: "@cases", transform: "@preprocessing"}
evaluator:
  _target_: renalkit.workflow.CaseEvaluator
  name: forest evaluation
  device: "@device"
  network: "@network_def"
  dataset: "@dataset"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
  tracker: "@tracker"

initialize: [{_target_: renalkit.workflow.start_ranks}]
evaluation: $@evaluator.run()
run: "@evaluation"
finalize: [{_target_: renalkit.workflow.stop_ranks}]
