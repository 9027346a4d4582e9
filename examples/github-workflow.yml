# Builds the CPU image, trains briefly, and fails unless the result is good enough. Copy it to .github/workflows/.
name: train
on: [pull_request]
jobs:
  train:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      GRPO: docker run --rm -v ${{ github.workspace }}/work:/workspace -v ${{ github.workspace }}/cache:/cache
    steps:
      - uses: actions/checkout@v4
      # Set the repository variable to the index of torch's CPU builds; the image is several GB larger without it.
      - run: docker build --target cpu --build-arg "PIP_EXTRA_INDEX_URL=${{ vars.TORCH_CPU_INDEX }}" -t grpo:cpu .
      - run: mkdir -p work cache
      - name: Train
        run: $GRPO --user "$(id -u):$(id -g)" grpo:cpu train recipe=quickstart run.dir=run
      - name: Gate on accuracy
        run: $GRPO --user "$(id -u):$(id -g)" grpo:cpu eval run --min-accuracy 0.5
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: work/run/report.html
