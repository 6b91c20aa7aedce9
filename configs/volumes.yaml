# The cascade on static 3D scans, such as T2 MRI. Use the result with `renalkit segment`.
#   python -m monai.bundle run training --config_file "['configs/train.yaml','configs/volumes.yaml']" --data_list cases.csv
# For CT, add --window_hu [-125,275].

window_hu: null
volume_of: whole_kidney
simulate: ct
simulated_cases: 8
localiser_epochs: 8
epochs: 16
localiser_fill_mm: 0

localiser_transforms:
- {_target_: renalkit.workflow.ScaleScand, window_hu: "@window_hu"}
- {_target_: renalkit.workflow.RandFieldOfViewd, most: [0.1, 0.1, 0.2]}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 15, scale_range: [0.8, 1.25], stretch: 0.15}
- {_target_: renalkit.workflow.RandBoxd, spread: 0.05}
- {_target_: renalkit.workflow.WholeScand, shape: [64, 64, 48]}
- {_target_: renalkit.workflow.ScaleChannelsd}
- {_target_: renalkit.workflow.RandIntensityd, gain: 0.2, bias: 0.25, noise: 0.1, gamma: 0.25}
segmenter_transforms:
- {_target_: renalkit.workflow.ScaleScand, window_hu: "@window_hu"}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 25, stretch: 0.15}
- {_target_: renalkit.workflow.RandBoxd, spread: 0.06}
- {_target_: renalkit.workflow.CropToKidneyd, shape: [64, 64, 48], margin: 0.15, mirror_left: true}
- {_target_: renalkit.workflow.ScaleChannelsd}
- {_target_: renalkit.workflow.RandIntensityd, gain: 0.12, bias: 0.25, noise: 0.1, gamma: 0.3}
