"""A stand-in for SparseConvNet on our kernels. After `install()`, `import sparseconvnet` gives it."""

from sparsepool.compat._installing import SPARSECONVNET
from sparsepool.compat.sparseconvnet._counters import unset_attribute
from sparsepool.compat.sparseconvnet.containers import (
    AddTable,
    ConcatTable,
    Identity,
    JoinTable,
    Sequential,
    add_feature_planes,
    concatenate_feature_planes,
)
from sparsepool.compat.sparseconvnet.io import (
    BLInputLayer,
    BLOutputLayer,
    InputLayer,
    OutputLayer,
    SparseToDense,
)
from sparsepool.compat.sparseconvnet.networks import FullyConvolutionalNet, SparseResNet, SparseVggNet, UNet
from sparsepool.compat.sparseconvnet.pointwise import (
    ELU,
    SELU,
    BatchNormalization,
    BatchNormELU,
    BatchNormLeakyReLU,
    BatchNormReLU,
    BatchwiseDropout,
    Dropout,
    LeakyReLU,
    NetworkInNetwork,
    ReLU,
    Sigmoid,
    Tanh,
    synchronize_norms,
)
from sparsepool.compat.sparseconvnet.tensor import Metadata, SparseConvNetTensor
from sparsepool.compat.sparseconvnet.utils import checkpoint_restore, checkpoint_save, is_power2, toLongTensor
from sparsepool.compat.sparseconvnet.windows import (
    AveragePooling,
    Convolution,
    Deconvolution,
    MaxPooling,
    SubmanifoldConvolution,
    UnPooling,
    ValidConvolution,
)

__all__ = [
    "ELU",
    "SELU",
    "AddTable",
    "AveragePooling",
    "BLInputLayer",
    "BLOutputLayer",
    "BatchNormELU",
    "BatchNormLeakyReLU",
    "BatchNormReLU",
    "BatchNormalization",
    "BatchwiseDropout",
    "ConcatTable",
    "Convolution",
    "Deconvolution",
    "Dropout",
    "FullyConvolutionalNet",
    "Identity",
    "InputLayer",
    "JoinTable",
    "LeakyReLU",
    "MaxPooling",
    "Metadata",
    "NetworkInNetwork",
    "OutputLayer",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "SparseConvNetTensor",
    "SparseResNet",
    "SparseToDense",
    "SparseVggNet",
    "SubmanifoldConvolution",
    "Tanh",
    "UNet",
    "UnPooling",
    "ValidConvolution",
    "add_feature_planes",
    "checkpoint_restore",
    "checkpoint_save",
    "concatenate_feature_planes",
    "install",
    "is_power2",
    "synchronize_norms",
    "toLongTensor",
]

install = SPARSECONVNET.install
__getattr__ = unset_attribute
