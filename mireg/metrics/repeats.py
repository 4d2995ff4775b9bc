"""Notice repeated examples. A copy is no new evidence, and a prior that has seen an example must not score its copy."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.loaders import Batch
from .._utils.nested import tensors
from ..rates.reading import total

#: An input that comes this often is taken to be that common, as a blank image may be, and not to have been copied.
COMMON = 10
_IDENTITY_BITS = 24  # Few enough for any float to hold.


def fingerprints(batch: Batch, examples: int) -> Tensor:
    """A 64-bit hash of each example's inputs, on the CPU. Zeros add nothing, so trailing padding does not change it."""
    hashes = []
    for at, x in enumerate(tensor for tensor in tensors(batch[:2]) if tensor.shape[:1] == (examples,)):
        if x.is_floating_point():
            x = (x.float() + 0).view(torch.int32)  # Adding zero turns −0 into 0.
        words = x.long().unsqueeze(1).flatten(1)
        generator = torch.Generator("cpu").manual_seed(at)
        multipliers = 2 * torch.randint(2**62, words.shape[1:], generator=generator, device="cpu") + 1
        hashes.append((words * multipliers.to(words.device)).sum(1).cpu())
    # If no input has the batch first, every example counts as new.
    return total(hashes) if hashes else 4 * torch.randint(2**62, (examples,), device="cpu")


def hashes_of_groups(groups: Iterable[Hashable] | Tensor) -> Tensor:
    """A hash for each example that only those of its group share."""
    numbers: dict[Hashable, int] = {}
    ids = groups.tolist() if hasattr(groups, "tolist") else groups
    own = torch.tensor([numbers.setdefault(each, len(numbers)) for each in ids], dtype=torch.long, device="cpu")
    return (own + 1) << (64 - _IDENTITY_BITS)


def identities_of(hashes: Tensor) -> Tensor:
    """The well-mixed high bits of each hash."""
    return (hashes >> (64 - _IDENTITY_BITS)) % 2**_IDENTITY_BITS


class Repeats(NamedTuple):
    """What the hashes of a whole pass show.

    Attributes:
        examples: How many there were.
        distinct: How many of them differ.
        independent: How many are no copy of an earlier one.
        in_common_inputs: How many have an input that comes at least `COMMON` times.
        copied: The identities of the inputs that have copies.
        grouped: Whether the hashes are those of the user's groups, in which all examples count as copies.
    """

    examples: int
    distinct: int
    independent: int
    in_common_inputs: int
    copied: Tensor
    grouped: bool

    @staticmethod
    def among(hashes: Tensor, grouped: bool = False) -> "Repeats":
        values, counts = hashes.unique(return_counts=True)
        is_common = (counts >= COMMON) & (not grouped)
        common = int(counts[is_common].sum())
        copied = identities_of(values[(counts > 1) & ~is_common])
        return Repeats(len(hashes), len(values), common + int((~is_common).sum()), common, copied, grouped)

    def independent_of(self, examples: int) -> int:
        return max(round(examples * self.independent / self.examples), 1)

    def groups(self, sample: Tensor) -> Tensor | None:
        """For a sample's identities, numbers that only copies share. None if there are no copies."""
        if not len(self.copied):
            return None
        sample = sample.cpu()
        return sample.where(torch.isin(sample, self.copied), -1 - torch.arange(len(sample), device="cpu"))

    def population(self) -> str:
        if 2 * self.in_common_inputs > self.examples:
            return (
                f"these {self.distinct:,} distinct examples, which are repeated so often that they stand for themselves"
            )
        about = "the distribution that the examples were drawn from"
        if self.grouped:
            return f"{about}, in {self.distinct:,} independent groups"
        if self.distinct == self.examples:
            return about
        return f"{about}. {self.examples - self.distinct:,} of the examples are repeats, which the errors allow for"
