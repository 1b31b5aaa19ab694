site_name: leafwise
site_description: Compile, fit and save nested scientific models on JAX.
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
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
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Recipes: recipes.md
  - Models:
      - trees.md
      - classes.md
      - compiled-calls.md
      - capture-and-ownership.md
  - Fitting:
      - curves.md
      - functions.md
      - data.md
      - labelled.md
      - instruments.md
      - parameters.md
      - fitting.md
      - batches.md
      - long-runs.md
      - shared.md
      - uncertainty.md
      - speed.md
      - priors.md
      - sampling.md
      - differentiating.md
  - Saving:
      - checkpoints.md
      - training.md
      - export.md
      - command-line.md
  - Coming from:
      - from-lmfit.md
      - from-jaxstro.md
      - from-stringjax.md
  - Look-up:
      - reference.md
      - model-details.md
      - curve-details.md
      - fitting-details.md
      - saving-details.md
      - checkpoint-format.md
      - export-format.md
      - limits.md
      - performance.md
      - architecture.md
