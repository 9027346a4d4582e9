fn: [think_format]
