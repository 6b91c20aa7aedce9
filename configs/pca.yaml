# The default cascade on principal components over time, as in the paper, instead of time windows.
#   python -m monai.bundle run training --config_file "['configs/train.yaml','configs/pca.yaml']"
# docs/figures.md compares the two.

components: 5

localiser_transforms:
- {_target_: renalkit.workflow.PrincipalComponentsd, count: "@components"}
- {_target_: renalkit.workflow.RandFieldOfViewd, most: [0.1, 0.15, 0.2]}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 15, scale_range: [0.5, 1.25], stretch: 0.2, mirror_share: 0.5}
- {_target_: renalkit.workflow.RandBoxd, spread: 0.06}
- {_target_: renalkit.workflow.WholeScand, shape: [64, 48, 64]}
- {_target_: renalkit.workflow.ScaleChannelsd, first_apart: true}
- {_target_: renalkit.workflow.RandSignd}
- {_target_: renalkit.workflow.RandIntensityd, gain: 0.3, bias: 0.3, noise: 0.15, gamma: 0.3}
segmenter_transforms:
- {_target_: renalkit.workflow.PrincipalComponentsd, count: "@components"}
- {_target_: renalkit.workflow.RandPatientAffined, rotation_deg: 30, stretch: 0.15}
- {_target_: renalkit.workflow.RandBoxd, spread: 0.04}
- {_target_: renalkit.workflow.CropToKidneyd, shape: [64, 48, 96], margin: 0.1, mirror_left: true}
- {_target_: renalkit.workflow.ScaleChannelsd, first_apart: true}
- {_target_: renalkit.workflow.RandSignd}
- {_target_: renalkit.workflow.RandIntensityd, gain: 0.12, bias: 0.2, noise: 0.12, gamma: 0.3}
