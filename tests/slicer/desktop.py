"""Test double of the Slicer desktop that hosts the real MONAI Label plugin, with Slicer's real scene and logic.

This module runs in an environment with slicer-core, which has no widgets, so the widgets are mocked.
"""

import itertools
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import SimpleITK as sitk
import slicer
import vtk
from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

LABEL_MAP_NODE_CLASS = "vtkMRMLLabelMapVolumeNode"


class Desktop:
    def __init__(self, plugin_directory):
        self.errors, self._temporary_directory, self._file_counter = (
            [],
            tempfile.TemporaryDirectory(),
            itertools.count(),
        )
        self.scene = slicer.mrmlScene = slicer.vtkMRMLScene()
        self._application = slicer.vtkSlicerApplicationLogic()
        self._application.SetMRMLScene(self.scene)
        logic_classes = {
            "Colors": slicer.vtkMRMLColorLogic,
            "Volumes": slicer.vtkSlicerVolumesLogic,
            "Segmentations": slicer.vtkSlicerSegmentationsModuleLogic,
        }
        self._logics = {name: logic_class() for name, logic_class in logic_classes.items()}
        for name, logic in self._logics.items():
            logic.SetMRMLApplicationLogic(self._application)
            logic.SetMRMLScene(self.scene)
            self._application.SetModuleLogic(name, logic)
        self._application.SetColorLogic(self._logics["Colors"])
        self._mock_application()
        sys.path.insert(0, plugin_directory)
        self._plugin = __import__("MONAILabel")

    def _mock_application(self):
        stub_class = type("Plain", (), {"__init__": lambda *_, **__: None})
        scripted_classes = {f"ScriptedLoadableModule{role}": stub_class for role in ("", "Logic", "Test", "Widget")}
        sys.modules.update(
            {
                "qt": MagicMock(QDialog=stub_class),
                "ctk": MagicMock(ctkSettingsPanel=stub_class),
                "SampleData": MagicMock(),
                "DICOMScalarVolumePlugin": MagicMock(),
                "vtkSegmentationCore": slicer,
                "sitkUtils": SimpleNamespace(PushVolumeToSlicer=self._import_itk_image),
                "slicer.i18n": SimpleNamespace(tr=str, translate=lambda _, text: text),
                "slicer.ScriptedLoadableModule": SimpleNamespace(__all__=list(scripted_classes), **scripted_classes),
            }
        )
        slicer.app, slicer.modules = MagicMock(), MagicMock()
        slicer.modules.segmentations.logic.return_value = self._logics["Segmentations"]
        vars(slicer.util).update(
            settingsValue=lambda _, default=None, converter=None: default,
            errorDisplay=lambda text, **options: self.errors.append(f"{text} {options.get('detailedText', '')}"),
            confirmOkCancelDisplay=MagicMock(return_value=True),
            getNodesByClass=lambda name: [*self.scene.GetNodesByClass(name)],
            saveNode=self._write_volume,
            **{name: MagicMock() for name in ("infoDisplay", "warningDisplay", "createProgressDialog")},
        )

    def _read_volume(self, path, node_class):
        reader, node = slicer.vtkMRMLVolumeArchetypeStorageNode(), self.scene.AddNewNodeByClass(node_class)
        reader.SetSingleFile(True)
        reader.SetFileName(str(path))
        assert reader.ReadData(node), path
        node.CreateDefaultDisplayNodes()
        return node

    def _write_volume(self, node, path):
        writer = self.scene.AddNewNodeByClass("vtkMRMLVolumeArchetypeStorageNode")
        writer.SetFileName(path)
        return writer.WriteData(node)

    def _import_itk_image(self, image, _, className):
        path = Path(self._temporary_directory.name, f"{next(self._file_counter)}.nrrd")
        sitk.WriteImage(image, path)
        return self._read_volume(path, className)

    def open_study(self, url, path, name, *, upload=False):
        """Open a study as the Next Sample button does or, if `upload` is True, as a local file that is uploaded."""
        self.scene.Clear(0)
        self.panel = panel = self._plugin.MONAILabelWidget()
        panel.ui, panel.tmpdir, panel.file_ext = MagicMock(), self._temporary_directory.name, ".nii.gz"
        panel.logic = self._plugin.MONAILabelLogic(panel.tmpdir)
        for method in ("invalidateConfigTable", "saveServerUrl", "createSam2ROINode", "createScribblesROINode"):
            setattr(panel, method, MagicMock())
        panel.ui.serverComboBox.currentText = url
        panel.ui.scribblesPlaceWidget.currentNode.return_value = None
        panel.fetchInfo()
        for selector, model_type in (
            ("segmentationModelSelector", "segmentation"),
            ("scribblesMethodSelector", "scribbles"),
        ):
            getattr(panel.ui, selector).currentText = next(
                name for name, model in panel.models.items() if model["type"] == model_type
            )
        self.volume = self._read_volume(path, "vtkMRMLScalarVolumeNode")
        self.volume.SetName(name)
        self.shape = self.volume.GetImageData().GetDimensions()
        if upload:
            panel.current_sample = {}
            panel.onUploadImage()
        else:
            panel._volumeNode = self.volume
            panel.initSample({"id": name}, autosegment=False)
        panel._segmentNode.CreateDefaultDisplayNodes()

    def get_segment_mask(self, name):
        """Return the segment `name` as a boolean array (x, y, z) on the volume's grid."""
        label_node, segment_names = self.scene.AddNewNodeByClass(LABEL_MAP_NODE_CLASS), vtk.vtkStringArray()
        segment_names.InsertNextValue(name)
        self._logics["Segmentations"].ExportSegmentsToLabelmapNode(
            self.panel._segmentNode, segment_names, label_node, self.volume
        )
        image = label_node.GetImageData()
        scalars = image.GetPointData().GetScalars() if image else None
        self.scene.RemoveNode(label_node)
        return (
            np.zeros(self.shape, bool) if scalars is None else vtk_to_numpy(scalars).reshape(self.shape, order="F") > 0
        )

    def set_segment_mask(self, name, mask):
        """Set the segment or scribble layer `name` to `mask`, a boolean array (x, y, z)."""
        self.panel.ensureScribblesLayersPresent()
        ijk_to_ras, label_image, logic = (
            vtk.vtkMatrix4x4(),
            slicer.vtkOrientedImageData(),
            self._logics["Segmentations"],
        )
        self.volume.GetIJKToRASMatrix(ijk_to_ras)
        label_image.SetDimensions(self.shape)
        label_image.SetImageToWorldMatrix(ijk_to_ras)
        label_image.GetPointData().SetScalars(numpy_to_vtk(mask.ravel("F").astype(np.uint8), deep=True))
        self.panel._segmentNode.GetSegmentation().SeparateSegmentLabelmap(name)
        logic.SetBinaryLabelmapToSegment(label_image, self.panel._segmentNode, name, logic.MODE_REPLACE)

    def update_scribbles(self, name):
        self.panel.ui.scribLabelComboBox.currentText = name
        self.panel.onUpdateScribbles()
