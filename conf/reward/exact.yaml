fn: [exact]
