"""What every bottleneck does: encode, sample, and leave a record of it on the output."""

import json
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution, kl_divergence

from .. import checks
from ..codes import Code, TableCode
from ..priors import Prior
from ..record import KEY, Call, Record, Tracker, note
from ..runtime import exporting, widen

FORMAT = 1


class StochasticBottleneck(nn.Module):
    """A layer that samples a code in training, and returns the code's centre in eval mode.

    A subclass defines `posterior(x)` and `prior()`. Both return a `torch.distributions.Distribution`.

    Args:
        in_features: The width of the input.
        latent_features: The width of the code, if it is not that of the input.
        dim: The feature axis. The first axis is the batch, and all others are positions.
    """

    prior: Callable[[], Distribution]

    def __init__(self, in_features: int, latent_features: int | None = None, *, dim: int = -1) -> None:
        super().__init__()
        checks.count("in_features", in_features)
        if latent_features is not None:
            checks.count("latent_features", latent_features)
        if dim == 0:
            raise ValueError("dim=0 is the batch axis. Use dim=-1 for vectors and tokens, or dim=1 for NCHW maps.")
        self.in_features, self.latent_features, self.dim = in_features, latent_features, dim
        self.out_features = latent_features or in_features
        self.name = type(self).__name__  # Its path in the model, once that is tracked.
        self.sampling: bool | None = None  # Set by `mireg.sampling`. None follows `training`.
        self.attachment: dict[str, Any] = {}  # How `attach` placed it.
        self.at_head = False
        self.trackers: list[Tracker] = []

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
        if exporting(x):
            return self._exported(x)
        # With no graph to notice it, a later in-place change to `x` would alter the recorded code.
        call = self._call(x if torch.is_grad_enabled() else x.clone())
        out = call.code.sample() if call.sampled else call.code.centre()
        # All that the rate depends on must be an ancestor of the output: DDP and FSDP look only there.
        # Subtracting an empty sum adds that edge and changes no bit.
        for tensor in (None if call.sampled else call.code.anchor), call.kl, call.prior and call.prior.table:
            if isinstance(tensor, Tensor) and (tensor.requires_grad or tensor is call.code.anchor):
                out = out - tensor[:0].sum()
        heard = note(call, out, self.trackers)
        out = self._like(out, x)
        if not heard and not out.requires_grad:
            setattr(out, KEY, Record([call], whole=False))
        return out

    def resample(self, x: Tensor, copies: int) -> Tensor:
        """Draw several codes for each example, stacked along the batch axis, without recording them."""
        code = self._call(x).code
        return self._like(torch.cat([code.sample() for _ in range(copies)]), x)

    def kl(self, call: Call, mask: Tensor | None, update: bool) -> Tensor:
        assert call.prior is not None
        return cast(Prior, self.prior).kl(cast(TableCode, call.code), call.prior, mask, update)

    def _call(self, x: Tensor) -> Call:
        expected = (*self.features(x).shape[:-1], self.out_features)
        posterior = self.posterior(x)
        if (shape := (*posterior.batch_shape, *posterior.event_shape)) != expected:
            raise ValueError(f"{self.name}.posterior must have shape {expected}, got {shape}. Use `self.features(x)`.")
        prior = self.prior()
        if isinstance(prior, Bernoulli):  # torch's KL does not broadcast this family.
            prior = prior.expand(posterior.batch_shape)
        kl = widen(kl_divergence(posterior, prior))
        return Call(self, _AnyCode(posterior), None, kl if posterior.event_shape else kl.sum(-1))

    def _exported(self, x: Tensor) -> Tensor:
        if self.training:
            raise RuntimeError("A traced or exported bottleneck cannot record its rate. Call `model.eval()` first.")
        return self._like(self._centre(x), x)

    def _centre(self, x: Tensor) -> Tensor:
        return self.posterior(x).mean

    def _like(self, out: Tensor, x: Tensor) -> Tensor:
        """Give a code the input's dtype and layout."""
        out = out.to(x.dtype)
        if self.dim == -1:
            return out
        out = out.movedim(-1, self.dim)
        return out.contiguous() if exporting(x) or x.is_contiguous() else out

    def get_extra_state(self) -> Tensor:
        # A tensor, because EMA helpers and safetensors take nothing else.
        text = json.dumps({"format": FORMAT, **self.attachment})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        saved = read_description(state)
        if not (saved and self.attachment):
            return
        # Options that one side lacks belong to another release, and the weights overwrite the initial noise.
        theirs, ours = saved["options"], self.attachment["options"]
        shared = (theirs.keys() & ours.keys()) - {"initial_noise"}
        if saved["kind"] != self.attachment["kind"] or any(theirs[name] != ours[name] for name in shared):
            raise ValueError(
                f"{self.name} was saved as {saved['kind']} with {saved['options']}, and is attached as "
                f"{self.attachment['kind']} with {self.attachment['options']}. Use `mireg.load` on the stock model."
            )

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("TorchScript cannot script a bottleneck. Use `torch.export`, or `mireg.detach` it first.")

    def extra_repr(self) -> str:
        return f"{self.in_features}, latent_features={self.latent_features}, dim={self.dim}"


class BuiltInBottleneck(StochasticBottleneck):
    """A bottleneck with a `Prior`, whose KL is fused and waits for the loss."""

    prior: Prior

    def __init_subclass__(cls) -> None:
        if "posterior" in vars(cls) or "prior" in vars(cls):  # The fast path would ignore them.
            for name in "_call", "_centre":
                setattr(cls, name, getattr(StochasticBottleneck, name))

    def posterior(self, x: Tensor) -> Distribution:
        return self._encode(self.features(x)).distribution()

    def _encode(self, features: Tensor) -> TableCode:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Call:
        return Call(self, self._encode(self.features(x)), self.prior.snapshot(), None)


class _AnyCode(Code):
    def __init__(self, posterior: Distribution) -> None:
        self.posterior, self.anchor = posterior, posterior.mean

    def distribution(self) -> Distribution:
        return self.posterior

    def sample(self) -> Tensor:
        if self.posterior.has_rsample:
            return self.posterior.rsample()
        return self.posterior.sample() + (self.anchor - self.anchor.detach())  # Straight-through.

    def centre(self) -> Tensor:
        return self.anchor


def read_description(state: Tensor) -> dict[str, Any]:
    """Decode what `get_extra_state` wrote. Averaging checkpoints may have turned it into floats."""
    description = json.loads(bytes(state.float().round().long().tolist()))
    if (found := description.pop("format")) > FORMAT:
        raise ValueError(f"This checkpoint has format {found}, and this mireg reads up to {FORMAT}. Upgrade mireg.")
    return description
