"""The `[tables]` section of a site's settings, which maps its names and values to the standard ones."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from fhir_mapping.tables.dates import DateOrder
from fhir_mapping.tables.schema import TABLES
from fhir_mapping.terminology.site import require_allowed


class TableSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    date_order: DateOrder | None = None
    date_orders: dict[str, DateOrder] = {}  # table -> order; overrides `date_order`
    decimal_mark: Literal[".", ","] | None = None
    files: dict[str, str] = {}  # file or sheet name, or a glob pattern -> table, or "ignore"
    columns: dict[str, dict[str, str]] = {}  # table -> standard column -> local column, or "" for none
    values: dict[str, dict[str, dict[str, str]]] = {}  # table -> standard column -> local value -> standard value

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        require_allowed([*self.date_orders, *self.columns, *self.values], TABLES, "a table")
        require_allowed(self.files.values(), [*TABLES, "ignore"], "a table")
        for table, columns in self.columns.items():
            require_allowed(columns, TABLES[table].columns, f"a column of {table}")
        for table, values_by_column in self.values.items():
            choices = {name: column.choices for name, column in TABLES[table].columns.items() if column.choices}
            require_allowed(values_by_column, choices, f"a coded column of {table}")
            for column, values in values_by_column.items():
                require_allowed(values.values(), choices[column].spellings, f"a value of {table}.{column}")
        return self
