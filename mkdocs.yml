site_name: nn_xp
site_dir: build/site
strict: true # A broken link, or a docstring that does not fit its function, fails the build.
use_directory_urls: false # So that the site opens from a folder.
exclude_docs: "*.py"
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Manual:
      - guide.md
      - estimators.md
      - columns.md
      - review.md
      - serving.md
      - solvers.md
      - equations.md
      - surrogates.md
      - recipes.md
      - extending.md
      - native.md
      - gpu.md
      - large-data.md
  - Reference:
      - reference/networks.md
      - reference/fitting.md
      - reference/estimators.md
      - reference/files.md
      - reference/devices.md
  - Background:
      - performance.md
      - mathematics.md
      - gradient-check.md
      - file-format.md
      - contributing.md

theme:
  name: readthedocs
  highlightjs: false # It would be fetched from the network.

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/shared_settings.py]
            members: false
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_if_no_docstring: true
            show_bases: false
            show_source: false
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
