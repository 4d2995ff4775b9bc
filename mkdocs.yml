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
  - Start: index.md
  - idea.md
  - Train:
      - beta.md
      - attaching.md
      - penalty.md
      - layers.md
      - saving.md
      - loops.md
      - own-layer.md
  - Measure:
      - logging.md
      - meaning.md
      - probing.md
      - bounds.md
  - Frameworks:
      - timm.md
      - lightning.md
      - transformers.md
      - lora.md
      - distributed.md
  - Results:
      - quality.md
      - tightness.md
      - papers.md
      - speed.md
      - models.md
  - reference.md
  - architecture.md
