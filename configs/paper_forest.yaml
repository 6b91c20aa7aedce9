# The paper's method: one forest over the whole volume, three classes, and the CT with two geodesic channels.
#   python -m monai.bundle run training --config_file "['configs/train_forest.yaml','configs/paper_forest.yaml']"
# The paper does not specify the values marked "ours"; docs/papers.md explains them.

geodesic: true            # false gives the paper's baseline, on the CT alone
trees: 8                  # ours
samples_per_tree: 100000  # ours
refine: false
anchor_to_outline: false
least_confidence: 0       # always output the most probable class, regardless of confidence
augmentation: null

whole_volume: {_target_: renalkit.workflow.WholeVolumed, spacing_mm: 3.0}                  # ours
distances: {_target_: renalkit.workflow.GeodesicDistanced, mm_per_hu: 0.5, max_mm: 300}  # ours
transforms: "$[@whole_volume, @distances] if @geodesic else [@whole_volume]"

stages:
- _target_: renalkit.forest.growing.Stage
  trees: "@trees"
  samples_per_tree: "@samples_per_tree"
  features_per_node: 100
  thresholds_per_feature: 10
  early_exit: false
  max_depth: 20           # ours
  min_leaf_samples: 10    # ours
  max_offset_mm: 100      # ours
  max_box_mm: 40          # ours
