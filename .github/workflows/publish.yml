name: publish

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read
  packages: write

jobs:
  image:
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda, tpu]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for a large image
        if: matrix.target != 'cpu'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift \
            /usr/lib/jvm /opt/hostedtoolcache
          docker image prune --all --force
          # A build holds the image's packages in a stage, in the image, and in a layer to push.
          free=$(df --output=avail --block-size=G "$(docker info --format '{{.DockerRootDir}}')" | tr -dc 0-9)
          if ((free < 30)); then
            echo "::error::$free GB are free, and this image needs about 30: use a larger runner"
            exit 1
          fi
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Build, test and push
        run: scripts/publish "ghcr.io/${GITHUB_REPOSITORY,,}" "$TARGET" >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: reports-${{ matrix.target }}
          path: results/image-*
