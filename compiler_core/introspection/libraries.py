"""What the core may ask about the layers of other libraries, of which it knows none itself."""

import functools
from typing import Any

from torch import Tensor, nn

from ipukeras.compiler_core.introspection.forwards import Forward


class Library:
    """Answers for one library. This base knows nothing."""

    def faster_forward(self, layer: nn.Module) -> Forward | None:
        """Returns one operator of torch's that computes what `layer` spells out, or None."""
        return None

    def only_multiplies(self, layer: nn.Module) -> bool:
        """Returns whether `layer` reads its `weight` only in a matrix product."""
        return False

    def initialise(self, layer: nn.Module) -> bool:
        """Gives first values to a layer from the meta device. Returns False if it cannot."""
        return False

    def flops(self, operator: str, args: Any) -> int:
        """Returns the work of a call, if the operator is one of this library's products."""
        return 0

    def is_quantised(self, weight: Tensor) -> bool:
        """Returns whether `weight` holds codes. Only then are the following methods called."""
        return False

    def count(self, weight: Tensor) -> int:
        """Returns how many numbers the codes stand for."""
        raise NotImplementedError

    def scales(self, layer: nn.Module) -> list[Tensor]:
        """Returns the tensors, neither parameters nor buffers, that give the codes their values."""
        raise NotImplementedError

    def settle(self, layer: nn.Module) -> None:
        """Undoes what passes have rearranged, and brings the scales to the weight's device."""
        raise NotImplementedError


LIBRARIES: list[Library] = []  # the front end adds its adapters


def faster_forward(layer: nn.Module) -> Forward | None:
    """Returns a library's stand-in. It gives way if the pass replaces the class's `forward`."""
    found = next(filter(None, (library.faster_forward(layer) for library in LIBRARIES)), None)
    return found and functools.partial(_unless_replaced, found, type(layer).forward, layer)


def _unless_replaced(
    faster: Forward, known: Forward, layer: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    own = type(layer).forward
    return faster(*args, **kwargs) if own is known else own(layer, *args, **kwargs)
