"""A module around another, which leaves that one's checkpoints as they are."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

_CHILD = "module."


class Wrapping(nn.Module):
    """Holds `module`, whose keys its state dict has, and whose parts it reads and replaces as its own."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        super().__init__()
        self.module = module
        self.training = module.training
        self.register_state_dict_post_hook(_drop_child_name)
        self.register_load_state_dict_pre_hook(_add_child_name)
        self.register_load_state_dict_post_hook(_report_without_child_name)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or "module" not in self._modules or not _holds(self.module, name):
            return super().__getattr__(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module" or not isinstance(value, (nn.Module, Tensor)) or not _holds(self.module, name):
            super().__setattr__(name, value)
        elif name in self.module._parameters and isinstance(value, Tensor):  # `functional_call` gives plain tensors
            self.module._parameters[name] = value  # type: ignore[assignment]
        else:
            setattr(self.module, name, value)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """The hooks serve within a parent. This also finds the layers' versions in a checkpoint of the bare module."""
        return self.module.load_state_dict(state_dict, strict, assign)


def _holds(module: nn.Module, name: str) -> bool:
    return name in module._modules or name in module._parameters or name in module._buffers


def _renamed(key: str, old: str, new: str) -> str:
    return new + key[len(old) :] if key.startswith(old) else key


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    state.update({_renamed(key, old, new): state.pop(key) for key in list(state) if key.startswith(old)})


def _drop_child_name(wrapper: Wrapping, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    _rename(state, prefix + _CHILD, prefix)
    # The layers' versions are looked up by their paths, so they are kept under both.
    versions = getattr(state, "_metadata", {})
    for path, version in list(versions.items()):
        if f"{path}.".startswith(prefix + _CHILD):
            versions[_renamed(f"{path}.", prefix + _CHILD, prefix)[:-1]] = version


def _add_child_name(wrapper: Wrapping, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename(state, prefix, prefix + _CHILD)
    vars(wrapper)["_loading_at"] = prefix


def _report_without_child_name(wrapper: Wrapping, incompatible: Any) -> None:
    prefix = vars(wrapper).pop("_loading_at")
    for keys in incompatible:
        keys[:] = [_renamed(key, prefix + _CHILD, prefix) for key in keys]
