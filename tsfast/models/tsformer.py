"""TSFormer and its heads on kernels. See docs/models.md; the options are `TSFormerConfig`'s."""

from .. import nn, ops, reference
from .base import OnKernels


class TSFormer(OnKernels, reference.TSFormer):
    __doc__ = reference.TSFormer.__doc__
    embedding_type = nn.PatchEmbedding
    unfold, score = staticmethod(ops.patchify), staticmethod(ops.patch_loss)


class TSFormerForecaster(OnKernels, reference.TSFormerForecaster):
    __doc__ = reference.TSFormerForecaster.__doc__
    embedding_type = nn.PatchEmbedding


class TSFormerClassifier(OnKernels, reference.TSFormerClassifier):
    __doc__ = reference.TSFormerClassifier.__doc__
    embedding_type = nn.PatchEmbedding
