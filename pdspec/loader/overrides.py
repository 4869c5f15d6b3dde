"""Merges --json-model-override-args into config.json.

A config can say one thing in several places. An override must win in whichever of them is read.
"""

from collections.abc import Mapping
from typing import Any

from pdspec.core.model_config import FULL_ATTENTION

_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")  # the newer name, and the older


def override_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge key by key, and any other value replaces the file's."""
    result = _merge(config, overrides)
    if "torch_dtype" in overrides:
        result["dtype"] = overrides.get("dtype", overrides["torch_dtype"])
    if isinstance(text_config := config.get("text_config"), dict):
        # A multimodal checkpoint keeps its language model's settings apart.
        outer = {key: value for key, value in overrides.items() if key not in ("text_config", "model_type")}
        inner = overrides.get("text_config", {})
        if isinstance(inner, dict):
            result["text_config"] = override_config(text_config, outer | inner)
    elif any(key in overrides for key in (*_ROPE_SECTIONS, "rope_theta")):
        result |= _override_rope(config, overrides)
    return result


def _merge(section: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(section)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict):
            value = _merge(result[key], value)
        result[key] = value
    return result


def _override_rope(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """New values for both sections, whichever name the file and the overrides each use."""
    parameters, scaling = (config.get(key) or {} for key in _ROPE_SECTIONS)
    changes = [overrides[key] for key in _ROPE_SECTIONS if key in overrides]
    if not all(isinstance(section, dict | None) for section in (parameters, scaling, *changes)):
        return {}  # the family's reader refuses it by name
    if any(FULL_ATTENTION in (change or {}) for change in changes):
        return {}  # it is by kind of layer already
    by_layer_type = FULL_ATTENTION in parameters
    stored = parameters[FULL_ATTENTION] if by_layer_type else parameters

    rope = _theta_of(stored) | (scaling or stored)
    for change in changes:
        if change is None or "rope_type" in change or "type" in change:
            rope = _theta_of(rope)  # one kind of scaling's options mean nothing to another
        rope |= change or {}
    rope |= _theta_of(overrides)

    if by_layer_type:
        return {"rope_parameters": parameters | {FULL_ATTENTION: rope}, "rope_scaling": None}
    return {"rope_parameters": None, "rope_scaling": rope}


def _theta_of(section: Mapping[str, Any]) -> dict[str, Any]:
    return {"rope_theta": section["rope_theta"]} if "rope_theta" in section else {}
