# Publishes a tag to the repo-id in build.toml. docs/contributing/publishing.md has the set-up.
name: Publish

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

# Every tag writes to the same branch on the Hub.
concurrency: publish

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: ci
    runs-on: ${{ vars.PUBLISH_RUNNER || 'ubuntu-24.04' }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # Some releases of Nix refuse a shallow clone.
          persist-credentials: false
      - uses: ./.github/actions/prepare
      - uses: cachix/install-nix-action@630ae543ea3a38a9a4166f03376c02c50f408342 # v31.11.0
        with:
          extra_nix_config: sandbox = true
      # Without the builder's binary cache, Nix builds its whole toolchain first.
      - uses: cachix/cachix-action@1eb2ef646ac0255473d23a5907ad7b04ce94065c # v17
        with:
          name: huggingface
          skipPush: true
      - name: Install the Python packages, out of the token's reach
        run: make .venv/.installed-dev
      - run: make publish
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
