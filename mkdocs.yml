site_name: mireg
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [style.css]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            heading_level: 3
            docstring_section_style: list
nav:
  - Start:
      - A first model: index.md
      - wrong-labels.md
      - beta.md
      - attaching.md
      - penalty.md
  - Look up:
      - logging.md
      - meaning.md
      - layers.md
      - saving.md
      - loops.md
      - frameworks.md
      - bounds.md
      - reference.md
      - architecture.md
  - Results:
      - noisy-results.md
      - quality.md
      - tightness.md
      - papers.md
      - speed.md
