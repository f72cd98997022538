"""Looking for values past half precision. A CPU computes such graphs in float32, and hides them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vitedge.export.half import HALF_LIMIT
from vitedge.models.model import Model
from vitedge.support.errors import VitedgeError

PRODUCTS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, torch.einsum


class _Products(TorchFunctionMode):
    """Attention's scores never cross a module's border."""

    def __init__(self, check: Callable[..., None], products: Collection[object]) -> None:
        super().__init__()
        self._check, self._products = check, products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs or {}))
        if func in self._products:
            self._check(found)
        elif func is functional.scaled_dot_product_attention and len(args) > 1:
            # Unscaled, as a fused kernel may apply the scale after the product.
            self._check(args[0] @ args[1].mT)
        return found


@contextmanager
def refusing_overflow(model: Model) -> Iterator[None]:
    """Within this block, the network raises an error that names the layer."""
    names = {layer: name for name, layer in model.network.named_modules()}
    entered: list[nn.Module] = []

    def check(*values: object) -> None:
        tensors = (each for each in values if isinstance(each, Tensor))
        if (reach := max((float(each.abs().max()) for each in tensors), default=0)) > HALF_LIMIT:
            raise VitedgeError(
                f"{model.card.source.name} cannot run in FP16: at "
                f"{names[entered[-1]] or 'its output'} values reach {reach:.3g}, past "
                f"{HALF_LIMIT:.0f}. Give --precision fp32."
            )

    def leave(layer: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        check(*inputs, output)
        entered.pop()

    # Attention aside, our ViT's bare products reduce or pool tokens: the graph does so in float32.
    products = PRODUCTS if model.network.is_traced else ()
    with ExitStack() as hooks, _Products(check, products):
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(lambda x, _: entered.append(x)))
            hooks.enter_context(layer.register_forward_hook(leave))
        yield
