"""Components that the bundle configs reference: transforms, datasets, inferers, engines and handlers."""

from renalkit.cascade.box_refinement import BoxSearch
from renalkit.cascade.cysts import CystRule
from renalkit.cascade.detection import KidneyDetector
from renalkit.cascade.torch_modules import Cascade
from renalkit.forest.channels import AutoContext, GeodesicDistanced, OutlineAppearanced, OutlineGeometryd
from renalkit.forest.outline_constraint import Anchoring
from renalkit.forest.patches import AroundEachKidneyd, WholeVolumed
from renalkit.transforms.input_channels import AnyContrastd, OutlineChanneld
from renalkit.transforms.intensity import ScaleScand
from renalkit.transforms.spatial import CropToKidneyd, ScaleChannelsd, WholeScand
from renalkit.transforms.temporal import BolusTiming, InterpolatedCurvesd, PrincipalComponentsd, TimeWindowsd
from renalkit.workflow.augment import (
    RandBoxd,
    RandCropPositiond,
    RandEnhancementd,
    RandFieldOfViewd,
    RandGammad,
    RandHideChanneld,
    RandIntensityd,
    RandOutlinesd,
    RandPatientAffined,
    RandSignd,
    RandTimingd,
)
from renalkit.workflow.cascade_training import select_starting_model, starting_networks, train_cascade
from renalkit.workflow.case_handlers import CaseProgress, SaveResults, ScoreCases
from renalkit.workflow.case_transforms import LoadLabeld, LoadOutlinesd, LoadScand
from renalkit.workflow.cohorts import cohort_results, fold_or_all, open_cohort
from renalkit.workflow.config_conversion import cascade_recipe, forest_recipe, recorded_steps
from renalkit.workflow.cross_validation import cross_validate
from renalkit.workflow.datasets import StageDataset
from renalkit.workflow.distributed import best_device, start_ranks, stop_ranks
from renalkit.workflow.evaluator import CaseDataset, CaseEvaluator
from renalkit.workflow.forest_training import ForestExamples, ForestTrainer, RefinerExamples
from renalkit.workflow.inferers import ModelInferer, bundle_model, open_networks, override_step, recorded_step
from renalkit.workflow.monai_patches import parsed_config
from renalkit.workflow.outputs import ModelOutput
from renalkit.workflow.sample_sources import ExampleCache
from renalkit.workflow.settings import Settings
from renalkit.workflow.simulated_samples import SimulatedExamples
from renalkit.workflow.tracking import Tracker
from renalkit.workflow.trainer import NetworkTrainer
from renalkit.workflow.training_handlers import KeepBest, LogTraining, ResumeTraining
from renalkit.workflow.training_step import HalfPrecisionInferer
