"""An upper bound above log N, where no example is near another: the prior is a mixture of local Gaussians.

Each component has the mean and the covariance of a few neighbouring codes. The prior is built from other folds than
the one that it scores.
"""

import math

import torch
from torch import Tensor

_SCORED = 2048  # The most examples that get a term. All of them serve as neighbours.
_LEAST_EXAMPLES = 200
_FLOAT32_LIMIT = 1e4  # Squared distances below this are rounded by about 0.001 nats.
# Neighbours in a component, and the components of that size. Small ones are sharp, and large ones cover the rest.
_COMPONENTS = {10: 256, 32: 96}
_UNEXPLAINED = 0.3  # The share of the neighbours' variance that is also allowed outside their span.
# Noise that follows the features' size differs between examples, so each component has several scales.
_SCALE_STEPS = 3


def upper_terms(values: Tensor, folds: Tensor, seed: int) -> Tensor | None:
    """log q(u|x) − log r(u) for each example, from normal posteriors of shape (examples, 2, units)."""
    loc, scale = values.unbind(1)
    # Centred and in units of the noise, so that the expanded squares do not cancel.
    unit = scale.square().mean(0).sqrt()
    loc = (loc - loc.mean(0)) / unit
    scale = scale / unit
    farthest = (loc / scale.amin(1, keepdim=True)).square().sum(1).max()
    if farthest < _FLOAT32_LIMIT and _float32_products_are_exact(loc):
        loc, scale = loc.float(), scale.float()
    noise = torch.randn(loc[:_SCORED].shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu").to(loc)
    codes = loc[:_SCORED] + scale[:_SCORED] * noise
    own = -0.5 * noise.square().sum(1) - scale[:_SCORED].log().sum(1)
    terms = []
    for fold in folds[:_SCORED].unique():
        others = folds != fold
        if others.sum() < _LEAST_EXAMPLES:
            return None
        scored = folds[:_SCORED] == fold
        terms.append(own[scored] - _log_prior(codes[scored], loc[others], scale[others]))
    return torch.cat(terms).double()


def _log_prior(codes: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """The examples are in a random order, so the first ones serve as the components' centres."""
    units = loc.shape[1]
    nearest = torch.cdist(loc[: max(_COMPONENTS.values())], loc).topk(max(_COMPONENTS), largest=False).indices
    groups = [nearest[:count, :size] for size, count in _COMPONENTS.items()]
    parts = [_local_gaussians(codes, loc[rows], scale[rows]) for rows in groups]
    distances, log_dets = (torch.cat(each, -1) for each in zip(*parts, strict=True))
    steps = torch.arange(-_SCALE_STEPS, _SCALE_STEPS + 1, device=codes.device).to(codes)
    log_scales = (steps * 3 / math.sqrt(units))[:, None, None]
    log_densities = -0.5 * (distances * (-log_scales).exp() + log_dets + units * log_scales)
    return log_densities.logsumexp((0, 2)) - math.log(len(steps) * len(log_dets))


def _local_gaussians(codes: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Each code's squared Mahalanobis distance to each component, and the components' log-determinants.

    `loc` and `scale` have the shape (components, neighbours, units). A covariance is D + LᵀL, for a diagonal D.
    """
    components, neighbours, _ = loc.shape
    mean = loc.mean(1)
    factors = (loc - mean[:, None]) / math.sqrt(neighbours - 1)
    diagonal = scale.square().mean(1) + _UNEXPLAINED * factors.square().sum(1)
    precision = diagonal.reciprocal()
    # Woodbury's identity: the inverse is D⁻¹ − CᵀC.
    weighted = factors * precision[:, None]
    inner = weighted @ factors.mT
    inner.diagonal(dim1=1, dim2=2).add_(1)
    root = torch.linalg.cholesky_ex(inner).L
    correction = torch.linalg.solve_triangular(root, weighted, upper=False)
    centres = (correction @ mean[..., None]).squeeze(-1)
    along = (codes @ correction.flatten(0, 1).T).view(-1, components, neighbours) - centres
    plain = codes.square() @ precision.T - 2 * codes @ (mean * precision).T + (mean.square() * precision).sum(1)
    log_dets = diagonal.log().sum(1) + 2 * root.diagonal(dim1=1, dim2=2).log().sum(1)
    return plain - along.square_().sum(2), log_dets


def _float32_products_are_exact(values: Tensor) -> bool:
    """A trial, because torch has several settings that make them coarser, such as TF32."""
    rows = values[:64]
    exact = rows @ rows.T
    return bool((rows.float() @ rows.float().T - exact).abs().max() <= 1e-5 * exact.abs().max())
