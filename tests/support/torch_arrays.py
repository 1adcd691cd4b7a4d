"""The interpreter takes NumPy arrays, and these tests hold PyTorch's tensors."""

import looptir as lt


def dtype_of(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def interpret(func, *arguments):
    import torch

    def shared(tensor, buffer):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        bits = getattr(torch, f"int{8 * tensor.element_size()}")
        return tensor.view(bits).numpy().view(buffer.dtype.to_numpy())

    lt.interpret(func, *map(shared, arguments, func.params))
