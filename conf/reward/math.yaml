fn: [math]
