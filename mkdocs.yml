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
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
exclude_docs: "*.py"
nav:
  - Start here: index.md
  - Tutorials:
      - Your optimizer, in a table for a paper: tutorials/optimizer.md
      - Your data, tuned and twinned: tutorials/real-data.md
      - Your network, simulated and predicted: tutorials/networks.md
      - A controller to ship: tutorials/controllers.md
  - How to:
      - Simulate and predict a task: tasks.md
      - Compare optimizers fairly: comparisons.md
      - Find a scaling law: scaling.md
      - Measure curvature and stability: curvature.md
      - Predict the Hessian: spectra.md
      - Solve the closures: dmft.md
      - Use Muon, Shampoo and SOAP: muon.md
      - Train on any objective: compose.md
      - Write your own data or method: extend.md
      - Test duality: duality.md
      - Control a language model: language.md
      - Run and write recipes: recipes.md
      - Use accelerators and clusters: clusters.md
  - Findings:
      - The article's three questions: questions.md
      - Gallery: gallery/index.md
      - benchmark: gallery/benchmark.md
      - scaling-laws: gallery/scaling-laws.md
      - real-data: gallery/real-data.md
      - edge-of-stability: gallery/edge-of-stability.md
      - rate-transfer: gallery/rate-transfer.md
      - sector-times: gallery/sector-times.md
      - muon-panel: gallery/muon-panel.md
      - hierarchy: gallery/hierarchy.md
      - sample-threshold: gallery/sample-threshold.md
      - escape-times: gallery/escape-times.md
      - tune-muon: gallery/tune-muon.md
      - scaling: gallery/scaling.md
      - dmft: gallery/dmft.md
      - frozen-features: gallery/frozen-features.md
      - bbp: gallery/bbp.md
      - hessian-trajectory: gallery/hessian-trajectory.md
      - published: gallery/published.md
      - duality: gallery/duality.md
      - hierarchy-duality: gallery/hierarchy-duality.md
      - language-duality: gallery/language-duality.md
  - Reference:
      - Mathematics and evidence: mathematics.md
      - Muon, Shampoo and SOAP: muon-reference.md
      - Duality: duality-reference.md
      - Language models: language-reference.md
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
