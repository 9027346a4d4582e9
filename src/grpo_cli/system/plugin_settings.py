"""How a config names a user's part. It is apart from `plugins`, since rewards' workers do without pydantic."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Plugin(BaseModel):
    """A user's function or class. Its other keys are passed to it by name."""

    model_config = ConfigDict(extra="allow", frozen=True, serialize_by_alias=True)
    target: str = Field(alias="_target_")

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}
