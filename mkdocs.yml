# The manual as a site. scripts/build-docs builds it. A page's path is its path in the repository.
site_name: Rankwise
docs_dir: docs/site/assets
site_dir: build/site
hooks: [docs/site/hooks.py]

nav:
  - Home:
      - Rankwise: README.md
      - Contents: docs/index.md
      - Installing: docs/installing.md
      - Glossary: docs/glossary.md
      - Changelog: CHANGELOG.md
  - Tutorials:
      - From a test to a cluster: docs/tutorial.md
      - PyTorch without GPUs: docs/pytorch.md
      - Porting a trainer: docs/porting.md
      - Training GPT-2: docs/gpt.md
  - How-to:
      - Test and debug:
          - Finding bugs: docs/finding-bugs.md
          - Injecting faults: docs/faults.md
          - Testing without a GPU: docs/virtual-gpu.md
          - Replicas that drift apart: docs/drift.md
          - Checking PyTorch training: docs/pytorch-checks.md
          - Testing with pytest: docs/pytest.md
      - Predict and measure:
          - Predicting time: docs/timing.md
          - Predicting a PyTorch script: docs/pytorch-meta.md
          - Planning a layout: docs/plan.md
          - Tracing: docs/tracing.md
      - Train:
          - Data parallelism: docs/training.md
          - Training on GPUs: docs/training-on-gpus.md
          - Splitting a model: docs/parallelism.md
          - Sharding: docs/sharding.md
          - Pipelines: docs/pipelines.md
          - Experts: docs/experts.md
          - Mixed precision: docs/mixed-precision.md
          - Checkpoints: docs/checkpoints.md
          - Preemption: docs/preemption.md
      - Run on a cluster:
          - TCP and launchers: docs/tcp.md
          - GPUs and NCCL: docs/gpus.md
          - PyTorch's backend: docs/pytorch-backend.md
          - Going on after a lost rank: docs/elastic.md
          - Elastic training: docs/elastic-training.md
  - Reference:
      - The library:
          - Calls and their rules: docs/api.md
          - Helpers: docs/helpers.md
          - Symmetric memory: docs/symmetric-memory.md
          - The virtual GPU's rules: docs/virtual-gpu-rules.md
          - The NCCL backend's rules: docs/nccl.md
          - The checkpoint format: docs/checkpoint-format.md
          - Configuration and the command: docs/configuration.md
          - Backends: docs/backends.md
          - Names in PyTorch, MPI and NCCL: docs/names.md
      - Mistakes:
          - In C++: docs/gallery.md
          - In PyTorch: docs/gallery-pytorch.md
      - Measurements:
          - Accuracy of predictions: docs/accuracy.md
          - Kernels' times: docs/kernels.md
          - Benchmarks: docs/benchmarks.md
      - The project:
          - Architecture: docs/architecture.md
          - Contributing: CONTRIBUTING.md
      - Python package: docs/site/python.md
      - C++ headers: [] # The hooks list them.

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: | # The pages that show source files.
  /*.*.md
  /*/**
  !/docs/*.md

theme:
  name: material
  font: false
  icon: { logo: material/lan }
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [site.css]
extra:
  polyfills: [iframe-worker.js]

markdown_extensions:
  - attr_list
  - pymdownx.highlight:
      pygments_lang_class: true
      extend_pygments_lang: [{ name: jsonc, lang: json }, { name: cu, lang: cuda }]
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As GitHub does.

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()<>"`/]+|\.(?!\d)'
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            line_length: 100
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
  - mkdoxy:
      save-api: build/doxygen
      projects:
        headers:
          src-dirs: tensor/include core/include backends/include train/include
          template-dir: docs/site/templates
          doxy-cfg:
            AUTOLINK_SUPPORT: false
            EXCLUDE_PATTERNS: "*/detail/*"
            EXCLUDE_SYMBOLS: detail
            EXTRACT_ALL: true
            INPUT_FILTER: '"sed -Ezf docs/site/comments.sed"'
            PREDEFINED: __CUDACC__
            XML_NS_MEMB_FILE_SCOPE: true
            XML_PROGRAMLISTING: false
