# The hooks use the tools in .venv, so their versions are those of pyproject.toml and of CI.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, files: ^src/, pass_filenames: false}
      - {id: layers, name: import layers, entry: .venv/bin/lint-imports .ci/layers.toml, language: system, files: ^src/, pass_filenames: false}
