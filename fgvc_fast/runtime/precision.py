"""Which device and which number format to compute in."""

import torch

from fgvc_fast.errors import InputError
from fgvc_fast.runtime.execution import current_execution


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"The device {name!r} cannot be used here ({reason}). Set --device to cpu or cuda.") from None


def half_type(precision: str, device: torch.device, training: bool, learning_norms: bool) -> torch.dtype | None:
    """The type that a backbone autocasts to, or None for fp32.

    "auto" is bf16 where the hardware has it natively and fp16 on older GPUs. BatchNorm that is learning statistics
    takes fp16 on any GPU, because torch gives only that to cuDNN's faster kernels. A CPU scores and predicts in
    fp32 unless the caller or the recipe asks, so that a model gives the same answers on every CPU and in ONNX.
    """
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 and not learning_norms else "fp16"
    elif precision == "auto" and device.type == "cpu" and training and torch.cpu._is_avx512_bf16_supported():
        precision = "bf16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16 if device.type == "cuda" else None}.get(precision)


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The type that a pass computes in now: that of the caller's own autocast, else the execution's."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return current_execution().half
