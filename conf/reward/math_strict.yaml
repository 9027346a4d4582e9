fn: [math]
format: strict
