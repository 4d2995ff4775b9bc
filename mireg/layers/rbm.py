"""Binary codes from a restricted Boltzmann machine."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.hub import tqdm

from .. import checks
from ..codes import BernoulliCode
from ..priors import Prior
from ..runtime import widen
from .base import BuiltInBottleneck


class BernoulliRBMBottleneck(BuiltInBottleneck):
    """The hidden units of an RBM: u ~ Bernoulli(sigmoid(Wx + b)) (eq. 62).

    In training it returns exact zeros and ones with a straight-through gradient, and in eval mode their probabilities.
    Train it end to end with the penalty, or without labels with `fit`.

    Args:
        in_features: The number of visible units.
        latent_features: The number of hidden units. The default is `in_features`.
        dim: The feature axis.
        prior: "marginal" (the running mean activation), "learned" or "standard" (fair coins).
        visible: "bernoulli" for inputs in [0, 1], or "gaussian" for real ones, which the first `fit` standardizes.
    """

    input_mean: Tensor
    input_std: Tensor

    def __init__(
        self,
        in_features: int,
        latent_features: int | None = None,
        *,
        dim: int = -1,
        prior: str = "marginal",
        visible: str = "bernoulli",
    ) -> None:
        super().__init__(in_features, latent_features, dim=dim)
        checks.one_of("visible", visible, ("bernoulli", "gaussian"))
        self.gaussian = visible == "gaussian"
        self.prior = Prior(prior, BernoulliCode, self.out_features)
        self.weight = nn.Parameter(torch.empty(self.out_features, in_features))
        self.hidden_bias = nn.Parameter(torch.empty(self.out_features))
        # No task loss reaches it, and DDP stalls on a parameter that waits for a gradient.
        self.visible_bias = nn.Parameter(torch.empty(in_features), requires_grad=False)
        if self.gaussian:
            self.register_buffer("input_mean", torch.empty(in_features))
            self.register_buffer("input_std", torch.empty(in_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.in_features**-0.5)
        nn.init.zeros_(self.hidden_bias)
        nn.init.zeros_(self.visible_bias)
        if self.gaussian:
            self.input_mean.zero_()
            self.input_std.fill_(1)

    def _encode(self, features: Tensor) -> BernoulliCode:
        return BernoulliCode(widen(self._hidden_logits(self._standardize(features))))

    def _centre(self, x: Tensor) -> Tensor:
        return self._hidden_logits(self._standardize(self.features(x))).sigmoid()

    def free_energy(self, x: Tensor) -> Tensor:
        """−log p(x) up to a constant, for each example and position."""
        visible = self._standardize(self.features(x))
        own = 0.5 * (visible - self.visible_bias).square() if self.gaussian else -visible * self.visible_bias
        return own.sum(-1) - F.softplus(self._hidden_logits(visible)).sum(-1)

    @torch.no_grad()
    def gibbs(self, x: Tensor, steps: int = 1) -> Tensor:
        """Run a Gibbs chain from `x`, and return its last visible sample."""
        checks.count("steps", steps)
        visible = self._standardize(self.features(x))
        for _ in range(steps):
            visible = self._visible(_coins(self._hidden_probs(visible)), sample=True)
        if self.gaussian:
            visible = visible * self.input_std + self.input_mean
        return visible.movedim(-1, self.dim)

    @torch.no_grad()
    def fit(
        self,
        data: Tensor,
        *,
        epochs: int = 10,
        batch_size: int = 100,
        lr: float | None = None,
        momentum: float | Callable[[int], float] = 0.5,
        weight_decay: float = 1e-4,
        steps: int = 1,
        persistent: bool = False,
        progress: bool = True,
    ) -> list[float]:
        """Train without labels, by contrastive divergence with weight decay (eq. 63).

        Args:
            data: All the examples, shaped as `forward` takes them. They may stay on the CPU.
            epochs: Passes over the data.
            batch_size: Examples in each update.
            lr: The default is 0.1 for Bernoulli visible units, and 0.005 for Gaussian ones.
            momentum: A number, or a function of the epoch.
            weight_decay: λ of eq. 63. It applies to the weights alone.
            steps: Gibbs steps in each update: the k of CD-k.
            persistent: Continue the chains between updates, instead of restarting them at the data.
            progress: Show a progress bar.

        Returns:
            The mean squared reconstruction error of each epoch, on its last batch.
        """
        lr = (0.005 if self.gaussian else 0.1) if lr is None else lr
        for name, value in {"epochs": epochs, "batch_size": batch_size, "steps": steps, "len(data)": len(data)}.items():
            checks.count(name, value)
        checks.positive("lr", lr)
        checks.non_negative("weight_decay", weight_decay)
        rows = self.features(data).flatten(0, -2)
        before = {name: value.clone() for name, value in self.state_dict().items()}
        self._prepare(rows)
        parameters = self.weight, self.hidden_bias, self.visible_bias
        velocities = [torch.zeros_like(parameter) for parameter in parameters]
        chains, errors = None, []
        with tqdm(total=epochs, unit="epoch", disable=not progress) as bar:
            for epoch in range(epochs):
                keep = momentum(epoch) if callable(momentum) else momentum
                for index in torch.randperm(len(rows), device=rows.device).split(batch_size):
                    batch = self._standardize(rows.index_select(0, index).to(self.weight))
                    reached = self._contrast(batch, chains, steps, persistent, velocities, keep)
                    chains = reached if persistent else None
                    velocities[0].sub_(self.weight, alpha=weight_decay)
                    for parameter, velocity in zip(parameters, velocities, strict=True):
                        parameter.add_(velocity, alpha=lr)
                errors.append(F.mse_loss(self._visible(self._hidden_probs(batch), sample=False), batch).item())
                if not errors[-1] < 1e12:
                    self.load_state_dict(before)
                    raise RuntimeError(f"Contrastive divergence diverged, and was undone. Use an lr below {lr}.")
                bar.update(1)
        return errors

    def _prepare(self, rows: Tensor) -> None:
        low, high = (bound.item() for bound in rows.aminmax())
        if not -torch.inf < low <= high < torch.inf:
            raise ValueError("The data contain NaN or infinity. Remove those examples.")
        if not self.gaussian and (low < 0 or high > 1):
            raise ValueError(
                f"Bernoulli visible units take values in [0, 1], got [{low:.3g}, {high:.3g}]. "
                'Scale the data, or build the layer with `visible="gaussian"`.'
            )
        if self.gaussian and not self.input_mean.any() and (self.input_std == 1).all():
            std, mean = torch.std_mean(widen(rows), 0, correction=0)
            self.input_mean.copy_(mean)
            # A unit that barely varies would otherwise be blown up to the size of the others.
            self.input_std.copy_(std.clamp_min(0.1 * std.mean()) if std.any() else torch.ones_like(std))

    def _contrast(
        self, batch: Tensor, chains: Tensor | None, steps: int, persistent: bool, velocities: list[Tensor], keep: float
    ) -> Tensor:
        """Add the data's statistics less the model's to `velocities`. Return where the chains are."""
        hidden = self._hidden_probs(batch)
        chains = hidden if chains is None else chains
        for step in range(steps):
            # A chain that ends here needs no last visible sample: its mean has less variance and costs less.
            visible = self._visible(_coins(chains), sample=persistent or step < steps - 1)
            chains = self._hidden_probs(visible)
        signed = torch.cat([hidden / len(hidden), chains / -len(chains)])
        velocities[0].addmm_(signed.T, torch.cat([batch, visible]), beta=keep)
        velocities[1].mul_(keep).add_(signed.sum(0))
        velocities[2].mul_(keep).add_(batch.mean(0) - visible.mean(0))
        return chains

    def _standardize(self, features: Tensor) -> Tensor:
        return (features - self.input_mean) / self.input_std if self.gaussian else features

    def _hidden_logits(self, visible: Tensor) -> Tensor:
        return F.linear(visible, self.weight, self.hidden_bias)

    def _hidden_probs(self, visible: Tensor) -> Tensor:
        return self._hidden_logits(visible).sigmoid_()

    def _visible(self, hidden: Tensor, sample: bool) -> Tensor:
        mean = F.linear(hidden, self.weight.T, self.visible_bias)
        if self.gaussian:
            return mean.add_(torch.randn_like(mean)) if sample else mean
        return _coins(mean.sigmoid_()) if sample else mean.sigmoid_()


def _coins(probs: Tensor) -> Tensor:
    return torch.rand_like(probs).lt_(probs)  # Several times faster than torch.bernoulli on a CPU.
