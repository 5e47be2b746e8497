"""The source of an operator's adjoint: the user's term, called with its two rows exchanged.

The adjoint's items are the operator's targets with the vector, and its targets are the operator's
items with a 1 in the vector's place. The user's term then gives one entry of the matrix.
"""

import itertools
import re

# Comments and strings come first, so that no word inside one is taken for a name.
TOKEN = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\w+|\S""", re.DOTALL)
DECLARING = {"define", "int", "long", "real"}

# A name that ends in an underscore is unlikely to be a macro or a setting of the user's.
REAL = """
real term(const real *item_, const real *target_) {{
    return {entry}) * item_[{column}];
}}"""
REAL_OUT = """
void term(const real *item_, const real *target_, real *out_) {{
    {entry}, out_);
    out_[0] *= item_[{column}];
}}"""
COMPLEX = """
void term(const real *item_, const real *target_, real *out_) {{
    real entry_[2] = {{0, 0}};
    {entry}, entry_);
    out_[0] = entry_[0] * item_[{column}] + entry_[1] * item_[{column} + 1];
    out_[1] = entry_[0] * item_[{column} + 1] - entry_[1] * item_[{column}];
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
    sizes = {"M": columns, "TARGET_COLUMNS": target_columns, "OUTPUTS": f"{rows}L"}
    macros = "".join(f"#define forward_{name}_ {size}\n" for name, size in sizes.items())
    names = {name: f"forward_{name}_" for name in ["term", *sizes]}
    row_numbers = {"ITEM_INDEX": "TARGET_INDEX", "TARGET_INDEX": "ITEM_INDEX"}
    # A source that defines one of these itself keeps its own meaning for it.
    defined = {name for before, name in itertools.pairwise(tokens) if before in DECLARING}
    names |= {name: other for name, other in row_numbers.items() if name not in defined}
    renamed = TOKEN.sub(lambda token: names.get(token[0], token[0]), source)
    entry = f"forward_term_(target_, {'item_' if target_columns else 'ITEM_INDEX'}"
    form = REAL if values is None else REAL_OUT if values == 1 else COMPLEX
    return macros + renamed + "\n" + form.format(entry=entry, column=target_columns)
