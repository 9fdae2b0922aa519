# A main run, annealing on a better mixture, and long context: run/main/, run/anneal/ and run/long/.
# Each stage draws the documents that those before it have seen least.
input:
  - web=web/
  - code=code/
  - math=math/
output: run/
dedup: exact
validation-fraction: 0.001
validation-by-source: true
max-passes: 4
stages:
  - name: main
    tokens: 90B
    weight: {code: 0.15, math: 0.05}
  - name: anneal
    tokens: 9B
    weight: {code: 0.25, math: 0.25}
  - name: long
    tokens: 1B
    seq-length: 32768
    batch-size: 64
    packing: best-fit
    min-doc-tokens: 8192
