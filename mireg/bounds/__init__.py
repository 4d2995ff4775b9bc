"""The generalization bounds of the two papers, and what can be measured of them. Information is in nats."""

from .divergences import Informations, discrete_information, normal_information, total_variation
from .learners import (
    GapBounds,
    auxiliary_bound,
    cumulant_bound,
    estimate_bounds,
    inverse_legendre_dual,
    jensen_shannon_bound,
    jensen_shannon_cap,
    jensen_shannon_is_tighter,
    jensen_shannon_limit,
    lautum_information_bound,
    mutual_information_bound,
    pinsker_bound,
)
from .risks import decoder_efficiency, generalization_gap, risk
from .variational import Constants, Fit, leading_scale, theorem_constants, tightest_fit

__all__ = [
    "Constants",
    "Fit",
    "GapBounds",
    "Informations",
    "auxiliary_bound",
    "cumulant_bound",
    "decoder_efficiency",
    "discrete_information",
    "estimate_bounds",
    "generalization_gap",
    "inverse_legendre_dual",
    "jensen_shannon_bound",
    "jensen_shannon_cap",
    "jensen_shannon_is_tighter",
    "jensen_shannon_limit",
    "lautum_information_bound",
    "leading_scale",
    "mutual_information_bound",
    "normal_information",
    "pinsker_bound",
    "risk",
    "theorem_constants",
    "tightest_fit",
    "total_variation",
]
