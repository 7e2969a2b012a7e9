name: Prepare
description: Installs Python, and makes room for torch and CUDA.

runs:
  using: composite
  steps:
    - name: Remove the hosted image's unused toolchains
      if: runner.environment == 'github-hosted'
      shell: bash
      run: |
        sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache/CodeQL
        df -h .
    - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
      with:
        python-version: "3.11"
