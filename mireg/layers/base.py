"""What every bottleneck does: encode, sample, and leave a record of it."""

import json
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._utils import checks
from ..rates import internals, tracker
from ..rates.record import Layer
from .calls import DistributionCall, TableCall
from .noise import NoiseLevel
from .posterior import Posterior
from .priors import Prior

FORMAT = 1


class StochasticBottleneck(Layer):
    """A layer that samples a code in training, and returns the code's centre in eval mode.

    A subclass defines `posterior(x)` and `prior()`. Both return a `torch.distributions.Distribution`.

    Args:
        in_features: The width of the input.
        latent_features: The width of the code, if it is not that of the input.
        dim: The feature axis. The first axis is the batch, and all others are positions.

    Examples:
        >>> class UnitNoise(mireg.StochasticBottleneck):
        ...     def posterior(self, x):
        ...         return torch.distributions.Normal(self.features(x), 1.0)
        ...     def prior(self):
        ...         return torch.distributions.Normal(0.0, 1.0)
        >>> mireg.rate(UnitNoise(2)(torch.tensor([[1.0, 3.0]])))
        tensor([5.])
    """

    if TYPE_CHECKING:
        prior: Any  # A `Prior` module or a method.

    def __init__(self, in_features: int, latent_features: int | None = None, *, dim: int = -1) -> None:
        super().__init__()
        checks.count("in_features", in_features)
        if latent_features is not None:
            checks.count("latent_features", latent_features)
        if dim == 0:
            raise ValueError("dim=0 is the batch axis. Use dim=-1 for vectors and tokens, or dim=1 for NCHW maps.")
        self.in_features = in_features
        self.latent_features = latent_features
        self.out_features = latent_features or in_features
        self.dim = dim
        self.name = type(self).__name__
        self.attachment = {}
        self.at_head = False
        #: What `mireg.sampling` has asked for, by thread. A thread without an entry follows `training`.
        self.sampling: dict[int, bool] = {}

    def posterior(self, x: Tensor) -> Distribution:
        """The distribution q(u|x) of the code, with the units on its last axis."""
        raise NotImplementedError(f"{type(self).__name__} must define `posterior(x)` and `prior()`.")

    def features(self, x: Tensor) -> Tensor:
        """Check the width of `x`, and move its feature axis to the end."""
        traced = isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing()  # A trace cannot branch on a shape.
        if not traced and (x.ndim < 2 or not -x.ndim < self.dim < x.ndim or x.shape[self.dim] != self.in_features):
            raise ValueError(
                f"{self.name} expects a batch with {self.in_features} features on axis {self.dim}, got shape "
                f"{tuple(x.shape)}. Set `in_features` and `dim`, or give `attach` an `example_input`."
            )
        return x if self.dim == -1 else x.movedim(self.dim, -1)

    def forward(self, x: Tensor) -> Tensor:
        if internals.exporting(x):
            return self._exported(x)
        # With no graph to notice it, a later in-place change to `x` would alter the recorded posterior.
        own = x if torch.is_grad_enabled() else x.clone()
        call = self._call(self.posterior(own), x)
        code = call.code()
        recorded = tracker.note(call, code)
        if call.sampled or call.differentiable:
            output = self._like(code, x)
        elif _is_all_of(code, self.features(own)):
            output = x  # The posterior has the copy, and the model goes on with the original.
        else:
            output = self._like(code.clone(), x)
        return output if recorded else tracker.tag_lone_call(call, output)

    def is_untrained(self) -> bool:
        """Whether it is known never to have seen a training batch."""
        if isinstance(self.prior, Prior) and self.prior.kind == "marginal":
            return bool(self.prior.batches == 0)
        noise = getattr(self, "noise", None)
        return isinstance(noise, NoiseLevel) and bool((noise.bias == noise.start).all())

    def resample(self, x: Tensor, copies: int) -> Tensor:
        """Draw several codes for each example, stacked along the batch axis, without recording them."""
        stacked = x.repeat(copies, *[1] * (x.ndim - 1))
        return self._like(self._call(self.posterior(stacked), stacked).code(), x)

    def _call(self, posterior: Distribution, x: Tensor) -> TableCall | DistributionCall:
        self._check_shape(posterior, x)
        requested = self._requested_sampling()
        sampled = self.training if requested is None else requested
        prior = self.prior
        call: TableCall | DistributionCall
        if isinstance(prior, Prior) and (member := self._as_member(posterior, prior)) is not None:
            call = TableCall(self, member, prior, sampled)
        else:
            call = DistributionCall(self, posterior, prior(), sampled)
        call.silent_by_default = not sampled and requested is None
        return call

    def _as_member(self, posterior: Distribution, prior: Prior) -> Posterior | None:
        if isinstance(posterior, prior.family) and posterior.is_as_built():
            return posterior
        member = prior.family.adopt(posterior)
        if member is None and prior.kind == "marginal":
            raise TypeError(
                f"The marginal prior of {self.name} cannot be fitted to a {type(posterior).__name__} posterior. "
                'Build the layer with `prior="learned"`, or define `prior()`.'
            )
        return member

    def _check_shape(self, posterior: Distribution, x: Tensor) -> None:
        positions = list(x.shape)
        del positions[self.dim]
        expected = (*positions, self.out_features)
        if (shape := (*posterior.batch_shape, *posterior.event_shape)) != expected:
            raise ValueError(f"{self.name}.posterior must have shape {expected}, got {shape}. Use `self.features(x)`.")

    def _requested_sampling(self) -> bool | None:
        if not self.sampling:
            return None
        # On an accelerator, checkpointing runs the forward again in one of autograd's own threads.
        recomputing = not torch.compiler.is_compiling() and internals.in_backward()
        return self.sampling.get(tracker.thread(), self.sampling.get(0) if recomputing else None)

    def _exported(self, x: Tensor) -> Tensor:
        if self.training:
            raise RuntimeError("A traced or exported bottleneck cannot record its rate. Call `model.eval()` first.")
        posterior = self.posterior(x)
        return self._like(posterior.centre if isinstance(posterior, Posterior) else posterior.mean, x)

    def _like(self, code: Tensor, x: Tensor) -> Tensor:
        """Give a code the input's dtype and layout."""
        code = code.to(x.dtype)
        if self.dim == -1:
            return code
        code = code.movedim(-1, self.dim)
        return code.contiguous() if internals.exporting(x) or x.is_contiguous() else code

    @property
    def _extra_state(self) -> Tensor:
        # accelerate's FSDP loader looks every key of a state dict up as an attribute.
        return self.get_extra_state()

    def get_extra_state(self) -> Tensor:
        # A tensor, because EMA helpers and safetensors take nothing else.
        text = json.dumps({"format": FORMAT, **self.attachment})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        saved = read_description(state)
        if not (saved and self.attachment):
            return
        theirs = saved["options"]
        ours = self.attachment["options"]
        # Options that one side lacks belong to another release, and the weights overwrite the initial noise.
        shared = (theirs.keys() & ours.keys()) - {"initial_noise"}
        if saved["kind"] != self.attachment["kind"] or any(theirs[name] != ours[name] for name in shared):
            raise ValueError(
                f"{self.name} was saved as {saved['kind']} with {theirs}, and is attached as "
                f"{self.attachment['kind']} with {ours}. Use `mireg.load` on the stock model."
            )

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot script a bottleneck. Use `torch.export`, or `mireg.detach` it first.")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "sampling": {}}  # A copy is outside any `with mireg.sampling` block.

    def extra_repr(self) -> str:
        return f"{self.in_features}, latent_features={self.latent_features}, dim={self.dim}"


def _is_all_of(code: Tensor, features: Tensor) -> bool:
    """Whether the two are the same elements in the same order."""
    return code is features or (internals.eager() and type(code) is Tensor and code.is_set_to(features))


def read_description(state: Tensor) -> dict[str, Any]:
    """Decode what `get_extra_state` wrote. Averaging checkpoints may have turned it into floats."""
    description = json.loads(bytes(state.float().round().long().tolist()))
    if (found := description.pop("format")) > FORMAT:
        raise ValueError(f"This checkpoint has format {found}, and this mireg reads up to {FORMAT}. Upgrade mireg.")
    return description
