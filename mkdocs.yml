site_name: vitedge
site_description: Make Vision Transformers fit edge devices, and measure what it cost.
site_dir: build/site
theme:
  font: false
  features: [navigation.sections, content.code.copy]
use_directory_urls: false
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
nav:
  - Start: [index.md, install.md, tutorial.md, troubleshooting.md]
  - Guides:
      - data.md
      - classify.md
      - anomalies.md
      - segmentation.md
      - compress.md
      - models.md
      - python.md
      - deploy.md
      - hardware.md
  - Reference: [commands.md, recipes.md, results.md, methods.md, benchmarks.md]
  - Contributing: [architecture.md]
