# The paper's cascade: PCA for the localiser, 50 samples of each curve for the segmenter, and its U-Net, loss and Adam.
#   python -m monai.bundle run training --config_file "['configs/train.yaml','configs/paper.yaml']"
# The paper specifies no batch size or dropout rate; docs/papers.md lists the values chosen here.

localiser_epochs: 1000
epochs: 500
steps_per_epoch: 12       # one pass over the paper's 24 subjects
patience_epochs: null
val_interval: 10
batch_size: 2
learning_rate: 0.0001
decay_learning_rate: false
localiser_fill_mm: 0
search::contact_share: 0.1  # with no margin a kidney always touches its crop, so only broad contact means truncation

localiser_transforms:
- {_target_: renalkit.workflow.PrincipalComponentsd, count: 5}
- {_target_: renalkit.workflow.RandPatientAffined, scale_range: [0.6, 1.4]}
- {_target_: renalkit.workflow.WholeScand, shape: [64, 64, 64]}
- {_target_: renalkit.workflow.ScaleChannelsd}
segmenter_transforms:
- {_target_: renalkit.workflow.InterpolatedCurvesd, count: 50, duration_s: 300}
- {_target_: renalkit.workflow.CropToKidneyd, shape: [64, 64, 64], margin: 0}
- {_target_: renalkit.workflow.ScaleChannelsd}

localiser_network:
  _target_: renalkit.cascade.unet.UNet
  in_channels: $@recipe.localiser.channel_count
  classes: 3
  filters: [8, 16, 32, 64, 128]
  dropout: 0.25
segmenter_network:
  _target_: renalkit.cascade.unet.UNet
  in_channels: $@recipe.segmenter.channel_count
  classes: 2
  filters: [8, 16, 32, 64, 128]
loss: {_target_: renalkit.cascade.losses.InverseFrequencyCrossEntropy}
optimiser_class: {_target_: torch.optim.Adam, _mode_: callable, lr: "@learning_rate"}
