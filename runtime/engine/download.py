"""Results on their way from the device."""

import torch
from torch import Tensor


class Download:
    """The host waits only when it reads them, and not for work that was launched later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [each.to("cpu", non_blocking=True) for each in tensors]
        self._copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Tensor]:
        if self._copied:
            self._copied.synchronize()
        return self._copies
