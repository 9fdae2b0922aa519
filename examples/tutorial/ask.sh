preshuffle show out/ --uid 0
preshuffle trace out/ --id bisect.py
preshuffle find out/ "def insort_right"
