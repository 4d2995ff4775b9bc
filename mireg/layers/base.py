"""What every bottleneck does: encode, sample, and leave a record of it."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._utils import checks
from .._utils.precision import at_least_float32
from ..rates import internals, memory, tracker
from ..rates.record import Layer
from . import description
from .calls import DistributionCall, LayerCall, TableCall
from .noise import NoiseLevel
from .posterior import Posterior
from .priors import Prior

# A position is nearly blank below this share of the size that the prior expects.
_BLANK_SHARE = 0.05


class SamplingRequest(threading.local):
    """What `mireg.sampling` has asked for on this thread. A copy of a layer is outside any such block."""

    def __init__(self) -> None:
        self.enabled: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SamplingRequest, ()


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

    #: The parts that stay in 32 bits or more, because small steps and running means are lost in 16.
    _WIDE: ClassVar[tuple[str, ...]] = description.KEY, "prior"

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
        self.sampling = SamplingRequest()
        self.main_thread_samples: bool | None = None
        self.describe({})

    def describe(self, attachment: dict[str, Any]) -> None:
        """Keep how `attach` placed this layer, for its checkpoints."""
        self.attachment = attachment
        self.at_head = bool(attachment) and attachment["site"]["head"]
        # A buffer, because DeepSpeed saves nothing else, and accelerate looks every key up as an attribute.
        self.register_buffer(description.KEY, description.encode(attachment))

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
        if torch.compiler.is_compiling():
            return internals.with_side_effects(self._recorded, x)
        memory.release_spent()
        return self._recorded(x)

    def _recorded(self, x: Tensor) -> Tensor:
        sampled = self._samples()
        # Where no graph would notice it, a later in-place change to `x` would alter the recorded posterior.
        own = x if sampled and torch.is_grad_enabled() else x.clone()
        call = self._call(self.posterior(own), x, sampled)
        code = call.code()
        if sampled or call.differentiable:
            output = self._like(code, x)
        elif _is_all_of(code, self.features(own)):
            output = x  # The posterior has the copy, and the model goes on with the original.
        else:
            output = self._like(code.clone(), x)
        if call.differentiable and internals.eager():
            output = internals.with_a_new_node(output)
        return tracker.record_call(call, output)

    def is_untrained(self) -> bool:
        """Whether it is known never to have seen a training batch."""
        if isinstance(self.prior, Prior) and self.prior.kind == "marginal":
            return bool(self.prior.batches == 0)
        noise = getattr(self, "noise", None)
        return isinstance(noise, NoiseLevel) and bool((noise.bias == noise.start).all())

    def resample(self, x: Tensor, copies: int) -> Tensor:
        """Draw several codes for each example, stacked along the batch axis, without recording them."""
        stacked = x.repeat(copies, *[1] * (x.ndim - 1))
        return self._like(self._call(self.posterior(stacked), stacked, True).code(), x)

    def _call(self, posterior: Distribution, x: Tensor, sampled: bool) -> LayerCall:
        self._check_shape(posterior, x)
        prior = self.prior
        if isinstance(prior, Prior) and (member := self._as_member(posterior, prior)) is not None:
            return TableCall(self, member, prior, sampled)
        return DistributionCall(self, posterior, prior(), sampled)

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

    def request_sampling(self, enabled: bool | None) -> None:
        """For this thread. None follows `training`."""
        self.sampling.enabled = enabled
        if threading.current_thread() is threading.main_thread():
            self.main_thread_samples = enabled

    def _samples(self) -> bool:
        requested = self.sampling.enabled
        # On an accelerator, checkpointing runs the forward again in one of autograd's own threads.
        if requested is None and not torch.compiler.is_compiling() and internals.in_backward():
            requested = self.main_thread_samples
        return self.training if requested is None else requested

    def _least_size(self) -> Tensor | None:
        """Below this size of a position, the gradient of its noise stops growing."""
        if not torch.is_grad_enabled():
            return None
        prior = self.prior
        return _BLANK_SHARE * (prior.typical_size() if isinstance(prior, Prior) else torch.ones(()))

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        named = (*self.named_parameters(), *self.named_buffers())
        parts = [tensor for name, tensor in named if name.partition(".")[0] in self._WIDE]
        wide = {id(each) for tensor in parts for each in (tensor, tensor.grad if tensor.is_leaf else None)}
        super()._apply(lambda x: at_least_float32(fn, x) if id(x) in wide else fn(x), recurse)
        held = getattr(self, description.KEY)
        setattr(self, description.KEY, description.encode(self.attachment).to(held.device))  # `to_empty` wipes it.
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        key = prefix + description.KEY
        destination[key] = description.encode(self.attachment).to(destination[key].device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        key = prefix + description.KEY
        if key in state_dict:
            description.check_alike(self.name, state_dict[key], self.attachment)
        own = description.encode(self.attachment).to(state_dict.get(key, getattr(self, description.KEY)).device)
        super()._load_from_state_dict({**state_dict, key: own}, prefix, *args)
        unexpected = args[3]
        if key in unexpected:  # torch takes that name for the state of `get_extra_state`.
            unexpected.remove(key)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot script a bottleneck. Use `torch.export`, or `mireg.detach` it first.")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "main_thread_samples": None}

    def extra_repr(self) -> str:
        return f"{self.in_features}, latent_features={self.latent_features}, dim={self.dim}"


def _is_all_of(code: Tensor, features: Tensor) -> bool:
    """Whether the two are the same elements in the same order."""
    return code is features or (
        internals.eager() and type(code) is Tensor and not code.is_meta and code.is_set_to(features)
    )
