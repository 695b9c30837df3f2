site_name: hierflow
site_description: Composable Equinox modules for studying how networks learn features
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
use_directory_urls: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start here: index.md
  - Compose modules: compose.md
  - Muon and your optimizer: muon.md
  - Recipes: recipes.md
  - Hessian spectra: spectra.md
  - Mean-field theory: dmft.md
  - Gates and duality: duality.md
  - Language models: language.md
  - Mathematics and evidence: mathematics.md
  - Accelerators and clusters: clusters.md
  - Benchmarks: benchmarks.md
  - API: api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
