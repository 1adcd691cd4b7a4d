import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import looptir as lt
from looptir.ir.dtype import ELEMENT_TYPES
from looptir.runtime.dlpack import dlpack_view
from tests.support.fake_gpu import OnlyDlpack
from tests.support.programs import build_program, strided_copy_program

pytestmark = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy has DLPack 1.0 from 2.1"
)


class BeforeVersionOne(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Copying(OnlyDlpack):
    def __dlpack__(self, **options):
        return self.array.__dlpack__(**{**options, "copy": True})


class OnVulkan(OnlyDlpack):
    def __dlpack_device__(self):
        return 7, 0


class WithoutCapsule(OnlyDlpack):
    def __dlpack__(self, **options):
        return self.array


@pytest.mark.parametrize("target", ["c", "cuda-sim"])
@pytest.mark.parametrize("wrap", [OnlyDlpack, BeforeVersionOne])
def test_strided_views_are_used_in_place_and_released(wrap, target):
    a, whole = np.arange(60, dtype="int16").reshape(5, 12)[:, 2:11:4], np.zeros((4, 5), "int16")
    mod, references = build_program(strided_copy_program(target), target), sys.getrefcount(a)
    mod(wrap(a), wrap(whole[:3].T))
    assert sys.getrefcount(a) == references
    assert_array_equal(whole, [*a.T, [0] * 5])


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_is_read_as_pytorch_writes_it(shape):
    torch = pytest.importorskip("torch")
    for dtype in ELEMENT_TYPES:
        tensor = torch.empty((2, *shape), dtype=getattr(torch, dtype))[1]
        view = dlpack_view(tensor)
        assert (view.dtype, view.itemsize, view.shape) == (dtype, dtype.bytes, shape)
        assert view.address == tensor.data_ptr() or not tensor.numel()


def test_refusals():
    mod, a = build_program(strided_copy_program("c"), "c"), np.zeros((4, 3), "int16")
    cases = {
        "is written, but the array is read-only": OnlyDlpack(np.broadcast_to(a.copy(), a.shape)),
        "must have dtype int16, not complex64": OnlyDlpack(a.astype("complex64")),
        "cannot be read through DLPack": OnlyDlpack(a.astype(">i2")),
        "has a stride that is negative": OnlyDlpack(a.copy()[::-1]),
        "is written, and overlaps A": OnlyDlpack(a),
        "was copied by its library": Copying(a.copy()),
        "is on a device of DLPack's type 7": OnVulkan(a.copy()),
        "has a __dlpack__ that returned no": WithoutCapsule(a.copy()),
        r"is on cuda\(1\), but the function runs on cpu": OnlyDlpack(a.copy(), 1),
    }
    for message, output in cases.items():
        with pytest.raises(lt.ArgumentError, match=f"argument B {message}"):
            mod(a, output)
