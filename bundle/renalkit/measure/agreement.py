"""Agreement statistics between two sets of volumes."""

import numpy as np
from numpy.typing import ArrayLike

AGREEMENT_LIMIT_SDS = 1.96  # covers 95% of normally distributed differences
STATISTICS = (
    *("bias_ml", "lower_limit_ml", "upper_limit_ml"),
    *("bias_percent", "lower_limit_percent", "upper_limit_percent", "icc"),
)


def compute_bland_altman(first_ml: ArrayLike, second_ml: ArrayLike) -> dict[str, float | None]:
    """Return the Bland-Altman bias and limits of agreement of `second_ml - first_ml`, and the ICC.

    Percentages are relative to each pair's mean.
    """
    pairs_ml = np.column_stack([first_ml, second_ml]).astype(float)
    statistics: dict[str, float | None] = dict.fromkeys(STATISTICS)
    differences_ml = pairs_ml[:, 1] - pairs_ml[:, 0]
    for unit, differences in (("ml", differences_ml), ("percent", 100 * differences_ml / pairs_ml.mean(axis=1))):
        statistics[f"bias_{unit}"] = bias = float(differences.mean())
        if len(differences) > 1:
            half_width = AGREEMENT_LIMIT_SDS * float(differences.std(ddof=1))
            statistics |= {f"lower_limit_{unit}": bias - half_width, f"upper_limit_{unit}": bias + half_width}
    return statistics | {"icc": compute_intraclass_correlation(pairs_ml)}


def compute_intraclass_correlation(ratings: np.ndarray) -> float | None:
    """Return ICC(2,1), the absolute agreement of single readings, from (targets, readers) `ratings`."""
    target_count, reader_count = ratings.shape
    if target_count < 2:
        return None
    target_means, reader_means = ratings.mean(axis=1), ratings.mean(axis=0)
    target_mean_square = reader_count * target_means.var(ddof=1)
    reader_mean_square = target_count * reader_means.var(ddof=1)
    residuals = ratings - target_means[:, None] - reader_means + ratings.mean()
    error_mean_square = (residuals**2).sum() / ((target_count - 1) * (reader_count - 1))
    reader_term = reader_count * (reader_mean_square - error_mean_square) / target_count
    denominator = target_mean_square + (reader_count - 1) * error_mean_square + reader_term
    return float((target_mean_square - error_mean_square) / denominator) if denominator > 0 else None
