site_name: colofast
site_dir: build/site
theme: readthedocs
exclude_docs: "*.py*"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

nav:
  - index.md
  - Guides: [speed_up.md, kernels.md, tutorial.md]
  - Basics: [install.md, commands.md, loading.md, demo.md]
  - Speed: [patching.md, ops.md, cpu.md, gpu.md]
  - Data: [datasets.md, patients.md, prepare.md, depth.md]
  - Models: [colodiff.md, depthpilot.md, endogen.md, training.md]
  - Output: [realtime.md, live.md, synthetic_datasets.md, evaluation.md]
  - Project: [tested.md, benchmarks.md, development.md]
  - API reference:
      - reference/ops.md
      - reference/nn.md
      - reference/patching.md
      - reference/pipelines.md
      - reference/models.md
      - reference/data.md
      - reference/training.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference/examples_as_code.py]
            filters: ["!^_", "^__call__$", "!^extra_repr$"]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            show_bases: false
            show_source: false
            docstring_section_style: list
