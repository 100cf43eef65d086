"""The errors by which torch.compile gives up. They have no public names."""

from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

# Inductor's errors, and a missing Triton or C compiler, are of the first kind. A running kernel's are of neither.
CompilerError = (TorchDynamoException, FailOnRecompileLimitHit)
