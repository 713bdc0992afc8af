site_name: outlast
site_description: Survival analysis that stays right with few patients and many covariates
use_directory_urls: false  # so that the built pages open from a folder, with no server
exclude_docs: "*.py"

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from elsewhere
  navigation_depth: 2
extra_css: [style.css]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            show_labels: false
            separate_signature: true
            line_length: 100
            members_order: source
            merge_init_into_class: true
            inherited_members: [fit]
            filters: ["!^_", "!^(build_.*|compute_(fingerprint|response|scores)|describe_model|fit_for_prediction|get_ratio|get_theory_setting|prediction_notes|replace|shape|split_by_cause)$"]
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list

nav:
  - Start:
      - Overview: index.md
      - installation.md
      - first-fit.md
      - correction.md
      - Coming from other libraries: coming-from.md
  - Clinical studies:
      - planning.md
      - trials.md
      - treatment-effects.md
      - Prognostic models: prognostic-model.md
  - Event histories:
      - time-varying.md
      - competing-risks.md
      - multistate.md
      - recurrent-events.md
  - Omics:
      - genomics.md
      - selection.md
      - genome-scans.md
      - omics-files.md
  - Health records:
      - records.md
      - cohorts.md
      - history.md
      - validation.md
      - databases.md
  - Models:
      - models.md
      - cox.md
      - Logistic, linear, ordinal and Poisson: regression.md
      - Parametric and interval: parametric.md
      - subgroups.md
      - deep.md
      - Couplings and contacts: couplings.md
  - Input:
      - data.md
      - formulas.md
      - missing-values.md
      - large-data.md
  - Results:
      - reading-a-model.md
      - evaluation.md
      - explanations.md
      - Equations: equation.md
      - plots-and-report.md
  - Reference:
      - command-line.md
      - reference.md
      - parallel.md
      - model-files.md
      - theory.md
  - Benchmarks:
      - benchmarks.md
      - accuracy.md
      - On health records: records-benchmarks.md
      - speed.md
  - Development:
      - architecture.md
      - extending.md
