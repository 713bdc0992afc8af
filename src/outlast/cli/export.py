"""outlast export"""

import json
from pathlib import Path
from typing import Annotated

from outlast.cli import estimators, options
from outlast.cli.outputs import check_outputs, collect_privacy_warnings, describe_outputs
from outlast.cli.printing import print_json, print_to_stderr
from outlast.errors import InputError
lazy from outlast.io.files import write_file_atomically


def export(
    model: options.ModelPath,
    *,
    times: options.Times = "",
    out: Annotated[
        Path | None, options.option("FILE", "Also write it to a file: .json for data, .txt for text.")
    ] = None,
    keep_private: options.KeepPrivate = False,
    as_json: options.Json = False,
) -> None:
    """Print the equation that reproduces a saved model's predictions."""
    horizons = options.parse_times(times) or None
    if out is not None and out.suffix.lower() not in (".json", ".txt"):
        raise InputError(f"--out takes a file that ends in .json or .txt, not {str(out)!r}.")
    check_outputs([model], None, out)
    with collect_privacy_warnings() as messages:
        equation = estimators.load_estimator(model).export_equation(horizons, keep_private=keep_private)
    if out is not None:
        text = json.dumps(equation, indent=1) if out.suffix.lower() == ".json" else str(equation)
        with write_file_atomically(out) as stream:
            stream.write(f"{text}\n".encode())
    print_to_stderr([*messages, *describe_outputs(equation=out)])
    if as_json:
        print_json(equation)
    else:
        print(equation)
