from ..data.formats import (
    MAX_NESTING,
    MAX_RECORD,
    Note,
    Rows,
    read_arrow,
    read_json,
    read_table,
    read_text,
)
