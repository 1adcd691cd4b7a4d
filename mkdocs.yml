site_name: looptir
site_description: A tensor compiler in pure Python
site_dir: build/site
use_directory_urls: false # The site then opens from disk, with no server.
exclude_docs: hooks.py
hooks: [docs/hooks.py]
watch: [looptir, tutorials]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      relaxed_headers: true # For "python fragment"
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

# In reading order, as in docs/index.md. docs/hooks.py makes the pages under api/ and repository/.
nav:
  - index.md
  - Getting started:
      - getting-started/install.md
      - getting-started/first-kernel.md
      - getting-started/tvm.md
  - Guides:
      - Without a schedule:
          - guides/operators.md
          - guides/auto-scheduling.md
          - guides/tuning.md
      - Scheduling:
          - guides/schedule.md
          - guides/moving-blocks.md
          - guides/propagation.md
          - guides/traces.md
          - guides/pictures.md
      - GPU kernels:
          - guides/threads.md
          - guides/written-kernels.md
          - guides/tensor-cores.md
          - guides/hopper.md
          - guides/fusion.md
          - guides/dependent-reductions.md
          - guides/reducers.md
          - guides/scans.md
          - guides/sorting.md
          - guides/scatters.md
          - guides/grouped-gemm.md
          - guides/masks.md
          - guides/attention.md
          - guides/convolution.md
          - guides/memory-bound.md
          - guides/custom-intrinsics.md
      - Deploying:
          - guides/pytorch.md
          - guides/cupy.md
          - guides/export.md
  - Reference:
      - reference/language.md
      - reference/primitives.md
      - reference/targets.md
      - reference/simulator.md
      - reference/wmma.md
      - reference/command-line.md
      - reference/limits.md
      - reference/benchmarks.md
      - glossary.md
      - repository/CHANGELOG.md
      - API:
          - reference/api.md
          - api/looptir.md
          - api/looptir.script.md
          - api/looptir.te.md
          - api/looptir.ops.md
          - api/looptir.layout.md
          - api/looptir.intrin.md
          - api/looptir.ir.md
          - api/looptir.schedule.md
          - api/looptir.auto.md
          - api/looptir.auto.tuning.md
          - api/looptir.runtime.md
          - api/looptir.torch.md
          - api/looptir.testing.md
  - Internals:
      - architecture.md
      - internals/lowering.md
      - internals/testing.md
      - repository/CONTRIBUTING.md
