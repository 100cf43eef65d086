"""The precision that Composer starts in, which everything outside the FP8 layers keeps."""


def outer_precision(asked: str, *, fp8: bool = False, on_cpu: bool = False) -> str:
    """Never amp_fp8: fp8_ckpt sets that itself, for the steps that run in FP8. A CPU Trainer takes only fp32."""
    if on_cpu:
        return "fp32"
    return "amp_bf16" if fp8 or asked.lower() == "amp_fp8" else asked
