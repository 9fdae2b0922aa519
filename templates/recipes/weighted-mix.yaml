# Three sources at set shares, without copies, and with no short document split between rows.
input:
  - web=web/
  - code=code/
  - wiki=wiki/
output: mix-batches/
weight:
  code: 0.25
  wiki: 0.05   # web takes the remaining 0.7
dedup: exact
min-doc-tokens: 16
validation-fraction: 0.001
packing: best-fit
steps: 50000
