# The cascade's localiser alone, on CT. It writes OUTPUT_DIR/ct_localiser.onnx, which proposes outlines for the forest.
#   python -m monai.bundle run training --config_file "['configs/train.yaml','configs/ct_localiser.yaml']" --data_list cases.csv

output_dir: runs/ct_localiser
volume_of: whole_kidney
simulate: ct
simulated_cases: 8
localiser_epochs: 12
localiser_fill_mm: 0
validation_share: 0
val_interval: 100
patience_epochs: null

localiser_transforms:
- {_target_: renalkit.workflow.ScaleScand, window_hu: [-125, 275]}
- {_target_: renalkit.workflow.RandFieldOfViewd, most: [0.1, 0.1, 0.2]}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 15, scale_range: [0.75, 1.25], stretch: 0.15, mirror_share: 0.2}
- {_target_: renalkit.workflow.RandCropPositiond, reach: [0.08, 0.1, 0.35]}
- {_target_: renalkit.workflow.WholeScand, shape: [64, 48, 48], spacing_mm: 5}
- {_target_: renalkit.workflow.RandEnhancementd}
- {_target_: renalkit.workflow.RandIntensityd, gain: 0.03, bias: 0.02, noise: 0.03, gamma: 0.05}

segmenter_transforms: null
segmenter_network: null
output::name: ct_localiser.onnx
steps: {localiser: {_target_: renalkit.workflow.recorded_steps, transforms: "@localiser_transforms", settings: "@settings"}}
network_def: {_target_: torch.nn.ModuleDict, modules: {localiser: "@localiser_network"}}
training::trainers: ["@locate::trainer"]
