name: Tools
description: Sets up Python, micromamba and nvcc, and makes room for torch's CUDA builds.
inputs:
  python:
    description: The version of Python.
    required: true
runs:
  using: composite
  steps:
    - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      shell: bash
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python }}
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - run: |
        micromamba create -y -q -p "$RUNNER_TEMP/cuda" -c conda-forge cuda-version=13.0 cuda-nvcc-impl
        echo "$RUNNER_TEMP/cuda/bin" >> "$GITHUB_PATH"
      shell: bash
