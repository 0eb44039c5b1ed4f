# A JupyterLab in which the notebooks run. The dependencies themselves are declared in pyproject.toml.
name: tokenglass
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - "--only-binary :all:"
      - --constraint constraints.txt
      - --editable .[serve,lab]
