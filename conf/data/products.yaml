# Word problems that need three digits times two, behind one example of a call of env=calculator. No download.
train: generated:products
