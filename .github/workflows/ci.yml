name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # Debian, because Ubuntu's chromium is a snap. The tests need ::1, and many open files.
    container:
      image: rust:1.95-bookworm
      options: --init --shm-size 1g --ulimit nofile=65536:65536 --sysctl net.ipv6.conf.lo.disable_ipv6=0
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-version: 2.9.0-0
          init-shell: none
          generate-run-shell: false
      - run: rustup component add clippy rustfmt
      # The checkout belongs to the runner's user, and the container runs as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  build:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Check that the versions match the tag
        run: |
          version=${GITHUB_REF_NAME#v}
          for file in Cargo.toml envoy/module/Cargo.toml deploy/helm/Chart.yaml; do
            if ! grep -qxF -e "version = \"$version\"" -e "version: $version" "$file"; then
              echo "$file does not have the tag's version" >&2
              exit 1
            fi
          done
      # The Dockerfile uses the dist profile, and fails if the module needs a glibc past 2.35.
      - name: Build the images
        run: |
          tag=${GITHUB_REF_NAME#v}-$ARCH
          docker build -f deploy/Dockerfile -t "weir:$tag" .
          docker build -f deploy/Dockerfile -t "weir-module:$tag" --target module .
          docker run --rm "weir:$tag" --version
      - name: Save the images, and the binary and the module from inside them
        run: |
          version=${GITHUB_REF_NAME#v}
          mkdir dist
          # pack IMAGE FILE
          pack() {
            local image=$1:$version-$ARCH name=dist/$1-$version-linux-$ARCH container
            docker save "$image" | gzip >"$name.image.tar.gz"
            # It is never started, but the module's image has no command, and one must be given.
            container=$(docker create "$image" unused)
            docker cp "$container:$2" - | gzip >"$name.tar.gz"
          }
          pack weir /usr/bin/weir
          pack weir-module /libweir_envoy.so
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.arch }}
          path: dist
          if-no-files-found: error

  sbom:
    if: startsWith(github.ref, 'refs/tags/v')
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-version: 2.9.0-0
          init-shell: none
          generate-run-shell: false
      # From the lock file, because the binaries do not record their crates.
      - name: List the crates
        env:
          SYFT_CHECK_FOR_APP_UPDATE: "false"
        run: |
          version=${GITHUB_REF_NAME#v}
          mkdir dist
          micromamba create --quiet --yes --prefix "$RUNNER_TEMP/syft" --channel conda-forge syft==1.44.0
          "$RUNNER_TEMP/syft/bin/syft" scan file:Cargo.lock --source-name weir --source-version "$version" \
            --output "spdx-json=dist/weir-$version.spdx.json"
      - uses: actions/upload-artifact@v7
        with:
          name: dist-sbom
          path: dist
          if-no-files-found: error

  # Only this job may write, and it runs none of the repository's code.
  release:
    needs: [build, sbom]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum weir-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --title "Weir ${GITHUB_REF_NAME#v}" \
            --notes "CHANGELOG.md has the changes, and the steps to upgrade." weir-* SHA256SUMS
