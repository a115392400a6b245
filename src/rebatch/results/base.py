"""What all results have in common."""

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    model_config = ConfigDict(
        ser_json_inf_nan="strings", populate_by_name=True, serialize_by_alias=True
    )
