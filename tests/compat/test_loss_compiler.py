from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import GPUTooOldForTriton, InductorError, TritonMissing

from composer_ext.compat.loss_compiler import CompilerError


def test_it_covers_the_ways_in_which_a_gpu_kernel_fails_to_build():
    for error in (BackendCompilerFailed, GPUTooOldForTriton, InductorError, TritonMissing):
        assert issubclass(error, CompilerError)
