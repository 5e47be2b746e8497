"""The source of an operator's adjoint: the user's term, called with its two rows exchanged.

The adjoint's items are the operator's targets with the vector, and its targets are the operator's
items with a 1 in the vector's place. The user's term then gives one entry of the matrix.
"""

import itertools
import re

# Comments and strings come first, so that no word inside one is taken for a name.
TOKEN = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\w+|\S""", re.DOTALL)
DECLARING = {"define", "int", "long", "real"}

REAL = """
real term(const real *item, const real *target) {{
    return {entry}) * item[{column}];
}}"""
REAL_OUT = """
void term(const real *item, const real *target, real *out) {{
    {entry}, out);
    out[0] *= item[{column}];
}}"""
COMPLEX = """
void term(const real *item, const real *target, real *out) {{
    real entry_[2] = {{0, 0}};
    {entry}, entry_);
    out[0] = entry_[0] * item[{column}] + entry_[1] * item[{column} + 1];
    out[1] = entry_[0] * item[{column} + 1] - entry_[1] * item[{column}];
}}"""


def is_scatter(source: str) -> bool:
    return ("scatter", "(") in itertools.pairwise(TOKEN.findall(source))


def adjoint_source(
    source: str, values: int | None, columns: int, target_columns: int, rows: int
) -> str:
    """For a matrix of so many `rows`, whose items have so many `columns` with the vector's.

    Without `target_columns`, the term takes `long j`.
    """
    tokens = TOKEN.findall(source)
    names = {
        "term": "forward_term_",
        "M": str(columns),
        "TARGET_COLUMNS": str(target_columns),
        "OUTPUTS": f"{rows}L",
    }
    row_numbers = {"ITEM_INDEX": "TARGET_INDEX", "TARGET_INDEX": "ITEM_INDEX"}
    # A source that defines one of these itself keeps its own meaning for it.
    defined = {name for before, name in itertools.pairwise(tokens) if before in DECLARING}
    names |= {name: other for name, other in row_numbers.items() if name not in defined}
    renamed = TOKEN.sub(lambda token: names.get(token[0], token[0]), source)
    entry = f"forward_term_(target, {'item' if target_columns else 'ITEM_INDEX'}"
    form = REAL if values is None else REAL_OUT if values == 1 else COMPLEX
    return renamed + "\n" + form.format(entry=entry, column=target_columns)
