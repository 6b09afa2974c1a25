"""Spectral normalisation keeps a weight's top singular vectors in buffers. The mean of such vectors is not that of
the mean weight, and dividing by the norm that it gives can blow a layer up. So an average gets vectors of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from samerun.internals.core import spectral_norms_of
from samerun.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class SpectralNorm:
    """The names of one's tensors."""

    weight: str
    left: str
    right: str
    dim: int

    def vectors(self, weight: Tensor, near: Tensor) -> dict[str, Tensor]:
        """Those of a whole `weight`, with the sign that is nearer to the left vector `near`."""
        matrix = weight.movedim(self.dim, 0).flatten(1).to(torch.promote_types(weight.dtype, torch.float64))
        is_wide = matrix.shape[0] <= matrix.shape[1]
        gram = (matrix @ matrix.mH if is_wide else matrix.mH @ matrix).nan_to_num(0, 0, 0)
        top = torch.linalg.eigh(gram).eigenvectors[:, -1]
        left = top if is_wide else functional.normalize(matrix @ top, dim=0)
        left = -left if torch.vdot(left, near.to(left)).real < 0 else left
        return {self.left: left, self.right: functional.normalize(matrix.mH @ left, dim=0)}

    def lazy_vectors(self, tensors: Mapping[str, LazyTensor], near: LazyTensor) -> dict[str, LazyTensor]:
        weight, left, right = tensors[self.weight], tensors[self.left], tensors[self.right]
        found = cache(lambda: self.vectors(weight.read(), near.read()))
        return {
            self.left: LazyTensor.made_by(lambda: found()[self.left], left.shape, left.dtype),
            self.right: LazyTensor.made_by(lambda: found()[self.right], right.shape, right.dtype),
        }


def spectral_norms(model: nn.Module) -> Iterator[SpectralNorm]:
    names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    for module in model.modules():
        for weight, left, right, dim in spectral_norms_of(module):
            yield SpectralNorm(names[weight], names[left], names[right], dim)
