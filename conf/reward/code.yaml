fn: [code]
