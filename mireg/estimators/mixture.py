from torch import Tensor


def upper_terms(values: Tensor, identities: Tensor, seed: int) -> Tensor | None:
    return None
