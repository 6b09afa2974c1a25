"""`task_args.model_config`: changes to a model's config, which are checked and merged key by key."""

from collections.abc import Mapping
from typing import Any

from samerun.config.arguments import bad_argument, check_choice, check_keys
from samerun.hf.describing import public_settings

# These say which code runs, and not what it computes.
_NO_SETTINGS = "architectures", "auto_map", "model_type", "transformers_version"


def changed_settings(config: Any, changes: Mapping[str, Any], merges_sections: bool) -> dict[str, Any]:
    """The config as a dict, with the changes."""
    _check_section("model_config", config, changes, is_root=True)
    check_choice("model_config.dtype", changes.get("dtype", "float32"), ("float32", "bfloat16", "float16"))
    if (attention := changes.get("attn_implementation")) not in (None, "sdpa", "eager"):
        raise bad_argument(
            "model_config.attn_implementation",
            f"is {attention!r}. Remove it to get a fused kernel, which keeps packed documents apart, or set it to sdpa "
            "or eager for Transformers' own.",
        )
    settings = config.to_dict()
    return public_settings(_merged(settings, changes) if merges_sections else {**settings, **changes})


def _merged(settings: Any, changes: Any) -> Any:
    if not (isinstance(settings, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**settings, **{key: _merged(settings.get(key), value) for key, value in changes.items()}}


def _check_section(name: str, config: Any, changes: Mapping[str, Any], is_root: bool = False) -> None:
    from transformers import PreTrainedConfig

    settings = public_settings(config.to_dict())
    sections = {key: part for key in settings if isinstance(part := vars(config).get(key), PreTrainedConfig)}
    # The text's section comes last, so that its hint wins.
    ordered = sorted(sections, key=lambda section: section == "text_config")
    meant = {key: f"{section}.{key}" for section in ordered for key in settings[section]} | config.attribute_map
    hints = {key: f"is no setting of this model. Did you mean {other}?" for key, other in meant.items()}
    known = settings.keys() - _NO_SETTINGS
    if is_root:
        known.add("attn_implementation")
    else:
        known.discard("dtype")
        hints |= {
            key: f"is set for the whole model, as model_config.{key}." for key in ("dtype", "attn_implementation")
        }
    check_keys(name, changes, sorted(known), hints)
    for key, value in changes.items():
        if key in sections and value is not None:
            if not isinstance(value, Mapping):
                raise bad_argument(f"{name}.{key}", f"is {value!r}, but is a section. Give the keys to change in it.")
            _check_section(f"{name}.{key}", sections[key], value)
        elif isinstance(value, Mapping) and key == "rope_parameters":
            _check_rope(f"{name}.{key}", settings[key] or {}, value)


def _check_rope(name: str, settings: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Another `rope_type` takes keys that the config does not have yet. Some models have a set for each layer type."""
    from transformers.modeling_rope_utils import RopeParameters

    layer_types = {key: part for key, part in settings.items() if isinstance(part, Mapping)}
    more = () if layer_types else (*RopeParameters.__annotations__, "type")
    check_keys(name, changes, sorted({*settings, *more}))
    for key, value in changes.items():
        if key in layer_types and isinstance(value, Mapping):
            _check_rope(f"{name}.{key}", layer_types[key], value)
