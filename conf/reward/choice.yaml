fn: [choice]
