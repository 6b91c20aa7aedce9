import pytest

from renalkit.workflow.progress import TrainingProgressBar, read_progress_percent


@pytest.mark.parametrize(("task", "expected_percent"), [("localiser", 10), ("stage 2 trees", 40), ("other", 0)])
def test_progress_bar_reports_overall_percent(tmp_path, monkeypatch, task, expected_percent):
    path = tmp_path / "progress.txt"
    path.touch()
    monkeypatch.setattr(TrainingProgressBar, "report_path", path)
    with TrainingProgressBar(total=8, mininterval=0) as progress_bar:
        progress_bar.set_description(task)
        progress_bar.update(2)
    assert read_progress_percent(path) == expected_percent
