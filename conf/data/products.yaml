# Products of three digits by two, behind one example of a call of env=calculator. Needs no download.
train: generated:products
