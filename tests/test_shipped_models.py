from renalkit.utils.bundle_paths import BUNDLED_MODELS, get_bundled_model_path


def test_bundled_models_are_within_git_size_limits():
    sizes_mb = [get_bundled_model_path(name).stat().st_size / 1e6 for name in BUNDLED_MODELS]
    assert max(sizes_mb) <= 15
    assert sum(sizes_mb) <= 40
