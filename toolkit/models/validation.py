"""Validating the keys of a config.json against a pydantic schema."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from toolkit.errors import LoadError
from toolkit.models.errors import make_unsupported_error
from toolkit_kernels.interface import AttentionShape

# Upper bounds far above any real model, so that a typo in a config is rejected before it causes an overflow.
LayerCount = Annotated[int, Field(ge=1, le=1024)]
ExpertCount = Annotated[int, Field(ge=1, le=4096)]
DimensionSize = Annotated[int, Field(ge=1, le=2**20)]


class FamilySettings(BaseModel):
    """The keys that only one family reads. They are exempt from `config_parser.FIXED_SETTINGS`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    ignored_rope_keys: ClassVar[tuple[str, ...]] = ()

    def get_common_settings(self) -> dict[str, Any]:
        """Values of `config_parser.HFConfig` that this family spells differently."""
        return {}


def validate_settings[Schema: BaseModel](schema: type[Schema], raw_config: dict[str, Any]) -> Schema:
    """Validate `raw_config` against `schema`. Raises a LoadError that names the first invalid setting."""
    try:
        return schema.model_validate(raw_config)
    except ValidationError as error:
        first_error = error.errors()[0]
        name = ".".join(part for part in first_error["loc"] if isinstance(part, str) and part.isidentifier())
        if first_error["type"] in ("literal_error", "extra_forbidden"):
            raise make_unsupported_error(name, first_error["input"]) from None
        if first_error["type"] == "missing":
            raise LoadError(f"The model's config is missing {name}.") from None
        reason = first_error["msg"].removeprefix("Value error, ")
        subject = f"setting {name}" if name else "config"
        raise LoadError(f"The model's {subject} is invalid: {reason}.") from None


def build_attention_shape(num_heads: int, num_kv_heads: int, head_dim: int) -> AttentionShape:
    if num_heads % num_kv_heads:
        raise LoadError(
            f"num_attention_heads ({num_heads}) is not divisible by num_key_value_heads ({num_kv_heads})."
        )
    if head_dim % 2 or not head_dim:
        raise make_unsupported_error("head_dim", head_dim)
    return AttentionShape(num_heads, num_kv_heads, head_dim)
