"""Binary codes from a restricted Boltzmann machine."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution
from torch.hub import tqdm

from .._utils import checks
from .._utils.precision import for_weight, no_autocast, widen
from ..rates.internals import exporting
from . import draws as standard
from .base import StochasticBottleneck
from .noise import add_weighted_sum
from .posterior import Posterior, smooth
from .priors import Prior

_DEFAULT_LR = {"bernoulli": 0.1, "gaussian": 0.005}
_DIVERGED_ERROR = 1e12
_LEAST_STD_SHARE = 0.1  # Of the mean over the units. One that barely varies would otherwise be blown up.


class BernoulliRBMBottleneck(StochasticBottleneck):
    """The hidden units of an RBM: u ~ Bernoulli(sigmoid(Wx + b)).

    This is eq. 62 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).
    In training it returns exact zeros and ones with a straight-through gradient, and in eval mode their probabilities.
    Train it end to end with the penalty, or without labels with `fit`.

    Args:
        in_features: The number of visible units.
        latent_features: The number of hidden units. The default is `in_features`.
        dim: The feature axis.
        prior: "marginal" (the running mean activation), "learned" or "standard" (fair coins).
        visible: "bernoulli" for inputs in [0, 1], or "gaussian" for real ones, which the first `fit` standardizes.

    Examples:
        >>> rbm = mireg.BernoulliRBMBottleneck(6, 4)
        >>> errors = rbm.fit(torch.rand(200, 6).round(), epochs=2, progress=False)
        >>> rbm(torch.rand(50, 6)).unique().tolist()
        [0.0, 1.0]
    """

    _WIDE = (*StochasticBottleneck._WIDE, "weight", "hidden_bias", "visible_bias", "input_mean", "input_std")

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
        self.prior = Prior(prior, BernoulliPosterior, self.out_features)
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

    def posterior(self, x: Tensor) -> Distribution:
        logits = self._hidden_logits(self._standardize(self.features(x)))
        return BernoulliPosterior(logits if exporting(x) else widen(logits))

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
        return visible.movedim(-1, self.dim).to(x.dtype)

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
        """Train without labels, by contrastive divergence with weight decay.

        This is eq. 63 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

        Args:
            data: All the examples, shaped as `forward` takes them. They may stay on the CPU.
            epochs: Passes over the data.
            batch_size: Examples in each update.
            lr: The default is 0.1 for Bernoulli visible units, and 0.005 for Gaussian ones.
            momentum: A number, or a function of the epoch.
            weight_decay: It applies to the weights alone.
            steps: Gibbs steps in each update: the k of CD-k.
            persistent: Continue the chains between updates, instead of restarting them at the data.
            progress: Show a progress bar.

        Returns:
            The mean squared reconstruction error of each epoch, on its last batch.
        """
        if not isinstance(data, Tensor):
            raise TypeError(
                f"`fit` takes all the examples in one tensor, got {type(data).__name__}. Use `torch.as_tensor(array)` "
                "for an array, or `torch.cat([x for x, _ in loader])` for a loader."
            )
        if lr is None:
            lr = _DEFAULT_LR["gaussian" if self.gaussian else "bernoulli"]
        for name, value in {"epochs": epochs, "batch_size": batch_size, "steps": steps, "len(data)": len(data)}.items():
            checks.count(name, value)
        checks.positive("lr", lr)
        checks.non_negative("weight_decay", weight_decay)
        rows = self.features(data).flatten(0, -2)
        before = {name: value.clone() for name, value in self.state_dict().items()}
        self._prepare(rows)
        parameters = self.weight, self.hidden_bias, self.visible_bias
        velocities = [torch.zeros_like(parameter) for parameter in parameters]
        chains = None
        errors = []
        with tqdm(total=epochs, unit="epoch", disable=not progress) as bar:
            for epoch in range(epochs):
                keep = momentum(epoch) if callable(momentum) else momentum
                for index in torch.randperm(len(rows), device=rows.device).split(batch_size):
                    batch = self._standardize(rows.index_select(0, index).to(self.weight.dtype).to(self.weight.device))
                    reached = self._contrast(batch, chains, steps, persistent, velocities, keep)
                    chains = reached if persistent else None
                    velocities[0].sub_(self.weight, alpha=weight_decay)
                    for parameter, velocity in zip(parameters, velocities, strict=True):
                        parameter.add_(velocity, alpha=lr)
                errors.append(F.mse_loss(self._visible(self._hidden_probs(batch), sample=False), batch).item())
                if not errors[-1] < _DIVERGED_ERROR:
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
            std, mean = torch.std_mean(rows.float(), 0, correction=0)
            self.input_mean.copy_(mean)
            self.input_std.copy_(std.clamp_min(_LEAST_STD_SHARE * std.mean()) if std.any() else torch.ones_like(std))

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
        features = for_weight(features, self.weight)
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


class BernoulliPosterior(Bernoulli, Posterior):
    """Independent binary units. A prior's one row is the probability of 1."""

    rows = 1

    def __init__(self, logits: Tensor) -> None:
        Distribution.__init__(self, logits.shape, validate_args=False)
        self.inputs = (logits,)
        self.logits = self._param = logits
        self._probs: Tensor | None = None

    @property
    def probs(self) -> Tensor:
        if self._probs is None:
            self._probs = self.logits.sigmoid()
        return self._probs

    @property
    def centre(self) -> Tensor:  # type: ignore[override]
        return self.probs

    @staticmethod
    def table(free: Tensor) -> Tensor:
        return free.sigmoid()

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return Bernoulli(smooth(table[0], 2), validate_args=False)

    @classmethod
    def adopt(cls, distribution: Distribution) -> Posterior | None:
        if type(distribution) is Bernoulli or isinstance(distribution, BernoulliPosterior):
            return BernoulliPosterior(widen(distribution.logits))
        return None

    def expand(self, batch_shape: Any, _instance: Any = None) -> Bernoulli:
        return Bernoulli(logits=self.logits.expand(batch_shape), validate_args=False)

    def is_as_built(self) -> bool:
        return self.logits is self.inputs[0]

    def draw(self) -> None:
        """The gradient does not depend on the coins, so `code` tosses them, and nothing is saved."""

    def code(self, noise: Tensor) -> Tensor:
        """Exact zeros and ones, with the gradient of the probabilities."""
        probs = self.probs.detach()
        uniform = standard.uniform(probs)
        if self.in_place:
            return uniform.lt_(probs).add_(probs, alpha=0)  # So that a NaN stays one.
        return (self.probs - probs) + (uniform < probs)

    def code_for_gradients(self, noise: Tensor) -> Tensor:
        return self.probs

    def divergence(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Σ p (l − l₀) − softplus(l) + softplus(l₀), for the logits l of the posterior and l₀ of the prior."""
        prior = smooth(table[0], 2)
        entropy = F.softplus(self.logits).addcmul_(self.probs, self.logits, value=-1)  # The large terms cancel first.
        with no_autocast(prior):
            kl = -add_weighted_sum(entropy.sum(-1) + torch.log1p(-prior).sum(), self.probs, prior.logit())
        return kl, [self.probs]

    def gradients(self, noise: Tensor, table: Tensor, grad_code: Tensor, grad_kl: Tensor) -> list[Tensor]:
        """dKL/dp = l − l₀."""
        grad = self.logits - smooth(table[0], 2).logit()
        torch.addcmul(grad_code, grad, grad_kl.unsqueeze(-1), out=grad)
        return [torch.ops.aten.sigmoid_backward.grad_input(grad, self.probs, grad_input=grad)]


def _coins(probs: Tensor) -> Tensor:
    return torch.rand_like(probs).lt_(probs)  # Several times faster than torch.bernoulli on a CPU.
