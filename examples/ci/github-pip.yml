# Copy to .github/workflows/. It checks your own environment, with no image.
name: bitproof

on: [push, pull_request]

permissions:
  contents: read

jobs:
  bitproof:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install your stack, and then bitproof
        run: |
          pip install -r requirements.txt
          pip install 'bitproof[torchao,train] @ git+https://git.example.com/team/bitproof@COMMIT'
      - run: bitproof check numerics --require torchao
      - run: bitproof audit --stop -- python train.py
      - name: Summarise
        if: always()
        run: |
          bitproof report results
          cat results/summary.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: bitproof
          path: results
