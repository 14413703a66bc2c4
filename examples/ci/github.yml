# Copy to .github/workflows/, and set IMAGE to what scripts/publish printed.
name: bitproof

on: [push, pull_request]

permissions:
  contents: read

jobs:
  bitproof:
    runs-on: ubuntu-24.04
    env:
      IMAGE: registry.example.com/team/bitproof@sha256:DIGEST
    steps:
      - name: Log in # leave this out for a public image
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
      - name: Run the sessions
        run: |
          mkdir results
          docker run --rm --network none --user "$(id -u)" -v "$PWD/results:/results" \
            -e BITPROOF_IMAGE="$IMAGE" "$IMAGE" nox -s numerics grad-norm all-gather e2e-fp8
      - name: Summarise
        if: always()
        run: |
          docker run --rm --user "$(id -u)" -v "$PWD/results:/results" "$IMAGE" \
            bitproof report /results
          cat results/summary.md >>"$GITHUB_STEP_SUMMARY"
      # On GitHub Enterprise Server, take the version that this action's README names for it.
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: bitproof
          path: results
